#!/usr/bin/env bash
# Builds the wheel, installs it with no constraints file, and trains the real SmolLM2 for a step outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH
cd "$scratch"

"${PYTHON:-python3}" -m venv env
mkdir source
git -C "$checkout" ls-files -z | tar -C "$checkout" --null -T - -c | tar -C source -x
env/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./source
env/bin/pip install --quiet wheels/*.whl
env/bin/pip check
env/bin/pip list | grep -E '^(arl.trainer|torch|transformers) '

env/bin/arl train quickstart --run.dir run --run.steps 1 --sft.steps 2 --rollout.tasks 4 --eval.episodes 8
env/bin/python -c '
import json
*_, step = map(json.loads, open("run/metrics.jsonl"))
assert step["step"] == 1 and step["grad_norm"] > 0 and step["logprob_gap"] < 1e-4, step
'
echo "A plain install trains."
