# Build a stored run again from its record, and compare the two.
stages:
  reproduce: {_target_: trtflow.sweeps.reproduce.reproduce}
