# Try small models on this GPU and library, and print a table for a bug report.
tracking: {enabled: false}
stages:
  selftest: {_target_: trtflow.selftest.stage.selftest}
