# Find where a run's engine parts from its model, what makes it pass, and where its time goes.
stages:
  explain: {_target_: trtflow.explaining.stage.explain}
