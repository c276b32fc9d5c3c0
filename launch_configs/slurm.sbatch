#!/usr/bin/env bash
# From the checkout, with the environment active:
#   sbatch launch_configs/slurm.sbatch runs/resnet50 --data imagenet-256 --model resnet50 --micro-batch-size 128
# The first argument is the run's folder, which all nodes must share. The rest goes to train.py.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

run=${1:?"Give the run's folder, and then train.py's arguments."}
shift
ranks_per_node=${RANKS_PER_NODE:-$SLURM_GPUS_ON_NODE}
margin=${MARGIN_SECONDS:-900} # for an evaluation that has just begun, and a save
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")

srun --kill-on-bad-exit bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' accelerate \
    --config_file launch_configs/multi_node.yaml \
    --num_machines "$SLURM_JOB_NUM_NODES" \
    --num_processes $((SLURM_JOB_NUM_NODES * ranks_per_node)) \
    --main_process_ip "${hosts%%$'\n'*}" \
    --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
    train.py "$@" --output "$run" --time-limit $((SLURM_JOB_END_TIME - $(date +%s) - margin))

# A failure has ended the script by now. So has a signal: SLURM itself requeues a job that it preempts, and one that
# was cancelled must stay so.
if [[ $(python -c 'import json, sys; print(json.load(sys.stdin)["status"])' <"$run/summary.json") == stopped ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
