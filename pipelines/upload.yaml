# Record in MLflow a run or a sweep that finished on disk only.
tracking: {enabled: false}
stages:
  upload: {_target_: trtflow.stages.upload.upload}
