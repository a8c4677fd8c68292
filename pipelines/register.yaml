# Register a verified engine that is already in MLflow.
tracking: {enabled: false}
stages:
  publish: {_target_: trtflow.stages.publish.publish}
