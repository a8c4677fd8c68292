# Build and save an engine, unverified.
extends: default
stages:
  precompile: null
  validate: null
  benchmark: null
