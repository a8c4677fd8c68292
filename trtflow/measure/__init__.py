"""Sample inputs, error metrics and timing statistics."""
