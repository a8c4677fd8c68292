# Hydra's root config. Settings and their defaults are declared in trtflow/settings.py and in the
# stages; later layers beat earlier ones: pipeline, experiment, `config=` file, command line.
defaults:
  - _self_
  - experiment: null
  - override hydra/launcher: parallel
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null  # each run writes its own .hydra/, with no password in it
  job:
    name: trtflow
    chdir: false
