# One Slurm job a variant. Needs the `slurm` extra. Set hydra.launcher.partition and the like.
defaults:
  - submitit_slurm

gpus_per_node: 1
cpus_per_task: 8
mem_gb: 32
timeout_min: 120
