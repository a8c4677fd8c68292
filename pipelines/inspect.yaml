# Describe a model, or an engine from its manifest.
tracking: {enabled: false}
stages:
  inspect: {_target_: trtflow.stages.inspect.inspect}
