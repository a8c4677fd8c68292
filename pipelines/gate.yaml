# Fail if a run is slower or less accurate than a baseline.
tracking: {enabled: false}
stages:
  gate: {_target_: trtflow.stages.gate.gate}
