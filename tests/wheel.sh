#!/usr/bin/env bash
# Builds the wheel, installs it with nothing else in a new environment, and uses it away from the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv env
source env/bin/activate
mkdir source  # A copy, as a build in place would pick up what an earlier one left in build/.
cp -r "$root"/{pyproject.toml,README.md,trainer} source
pip wheel --quiet --no-deps --wheel-dir wheels ./source
rm -r source
pip install --quiet wheels/*.whl

accelerate launch --config_file "$root/launch_configs/cpu_2_ranks.yaml" -m trainer train digits --epochs 3 --output run
trainer report run
trainer eval run --json | python -c 'import json, sys; assert json.load(sys.stdin)["top1"] > 90'
