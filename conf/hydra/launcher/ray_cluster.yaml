# One task a variant on a running Ray cluster. Needs the `ray` extra.
defaults:
  - ray

ray:
  init:
    address: auto
  remote:
    num_gpus: 1
    num_cpus: 8
    max_calls: 1  # a fresh process a variant, so that a failure leaves nothing behind
    max_retries: 0
