# Worker processes on this machine. `jobs` sets how many.
_target_: hydra_plugins.trtflow_launcher.ParallelLauncher
n_jobs: 1
