# Search for the fastest engine inside the accuracy budget, then build and verify it.
extends: default
stages:
  tune: {_target_: trtflow.tuning.stage.tune, after: profile}
