#!/usr/bin/env bash
# Build every model in two precisions, register the best of each, and promote those that pass the
# gate. Arguments are overrides for the sweep; GATE holds overrides for the gate.
set -euo pipefail
cd "$(dirname "$0")"

python -m trtflow -m --config-name base 'model=glob(*)' precision=fp32,fp16 \
  hydra.sweep.dir=outputs/ci "$@"

for file in conf/model/*.yaml; do
  name=$(basename "$file" .yaml)
  candidate=models:/$name@candidate
  production=models:/$name@production
  if found=$(python -m trtflow pipeline=inspect "engine=$production" 2>&1); then
    # fp16 may replace fp32, so an error inside the team's tolerance passes.
    python -m trtflow pipeline=gate "run=$candidate" "baseline=$production" \
      gate.error_floor=0.01 ${GATE:-}
  elif [[ $found != *"alias production not found"* ]]; then  # only a first version has no gate
    echo "$found" >&2
    exit 1
  fi
  python -m trtflow pipeline=register "engine=$candidate" "register=$name@production"
done
