#!/usr/bin/env bash
# Installs the built wheel with nothing else in a new environment, and uses it away from the checkout. Then it installs
# the package from a git URL with one extra after another, and uses each.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

uv="$root/.venv/bin/uv"
"${PYTHON:-python3}" -m venv --without-pip env
source env/bin/activate
if [ -n "${OLDEST:-}" ]; then
    python "$root/tests/oldest.py" | grep -E '^torch(vision)?==' > pins.txt
    export UV_CONSTRAINT="$scratch/pins.txt"
fi
mkdir source  # A copy, as a build in place would pick up what an earlier one left in build/.
cp -r "$root"/{pyproject.toml,README.md,trainer} source
"$uv" build --quiet --wheel --out-dir wheels source
git init --quiet repository
cp -r "$root"/{pyproject.toml,README.md,trainer} repository
git -C repository add .
git -C repository -c user.name=test -c user.email=test@example.invalid commit --quiet --message "The package"
rm -r source
"$uv" pip install --quiet --compile-bytecode wheels/*.whl

main_job() {
    python -c 'import torch; print("torch", torch.__version__)'
    accelerate launch --config_file "$root/launch_configs/cpu_2_ranks.yaml" -m trainer train digits --epochs 3 --output "$1"
    trainer report "$1"
    trainer eval "$1" --json | python -c 'import json, sys; assert json.load(sys.stdin)["top1"] > 90'
}
main_job run

"$uv" pip uninstall --quiet accel-trainer
cp "$root/tests/extras.py" .
for extra in heic tensorboard hdf5 onnx hf s3; do
    "$uv" pip install --quiet --compile-bytecode "accel-trainer[$extra] @ git+file://localhost$scratch/repository"
    MOTO_SERVER="$root/.venv/bin/moto_server" python extras.py "$extra"
done
main_job run-from-git
