# Run two engines on the same samples: differences, scores and times.
stages:
  compare: {_target_: trtflow.stages.compare.compare}
