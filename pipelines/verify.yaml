# Validate and time an engine that was built elsewhere.
stages:
  recall: {_target_: trtflow.stages.recall.recall}
  precompile: {_target_: trtflow.stages.precompile.precompile}
  validate: {_target_: trtflow.stages.validate.validate}
  benchmark: {_target_: trtflow.stages.benchmark.benchmark}
