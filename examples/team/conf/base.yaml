# What every model of the team is held to. Use it with --config-name base.
defaults:
  - _self_
  - model: classifier

dims: {batch: [1, 8, 32]}
validate: {tolerance: 0.01}
tracking: {experiment: team}
stages:
  size_gate: {_target_: team_stages.size_gate, after: serialize, limit_mb: 50}
