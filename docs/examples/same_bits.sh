#!/usr/bin/env bash
# Trains on one rank, and again on three ranks that are killed on the way. Both give the same file of weights.
set -euo pipefail
runs=$(mktemp -d)
trap 'rm -rf "$runs"' EXIT
train=(-m trainer train digits --epochs 2 --micro-batch-size 8 --save-every 10 --bitwise --device cpu --report=False)
three_ranks=(python -m torch.distributed.run --standalone --nproc-per-node 3 "${train[@]}" --output "$runs/three")

python "${train[@]}" --output "$runs/one" > /dev/null
echo "One rank has finished."

"${three_ranks[@]}" > /dev/null 2>&1 &
until [ -e "$runs/three/checkpoints/step-00000010" ]; do kill -0 $!; sleep 0.05; done
pkill -KILL -P $!
wait $! || echo "Three ranks were killed with SIGKILL."
"${three_ranks[@]}" 2> /dev/null | grep -o "resumed at step [0-9]*"

cd "$runs"
openssl sha256 {one,three}/checkpoints/step-00000044/model.safetensors
