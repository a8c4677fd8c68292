"""The framework: stages, wiring, runner, hooks and cache. It knows no ML library."""
