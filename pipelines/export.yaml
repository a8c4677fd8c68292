# Write a Triton model repository for a verified engine.
tracking: {enabled: false}
stages:
  export: {_target_: trtflow.stages.export.export}
