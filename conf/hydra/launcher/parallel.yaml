# Worker processes on this machine, which is the default. `jobs` sets how many.
defaults:
  - basic
