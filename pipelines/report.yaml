# Write report.html and results.csv for stored runs.
tracking: {enabled: false}
stages:
  report: {_target_: trtflow.stages.report.report}
