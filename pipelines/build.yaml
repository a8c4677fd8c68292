# Build and save an engine, unverified.
extends: default
stages:
  validate: null
  benchmark: null
