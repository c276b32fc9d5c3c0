#!/usr/bin/env bash
# From the checkout, with the environment active:
#   sbatch launch_configs/slurm.sbatch runs/resnet50 --data imagenet-256 --model resnet50 \
#       --batch-size 2048 --micro-batch-size 128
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

# One task of an array has the array's own id, which squeue and scontrol would take for all of its tasks.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}
# Slurm 22.05 does not set SLURM_JOB_END_TIME. For a job with no time limit, squeue prints a word.
end_time=${SLURM_JOB_END_TIME:-$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs "$job" --format %e)}
time_limit=()
if [[ $end_time =~ ^[0-9]+$ ]]; then
    seconds_left=$((end_time - $(date +%s)))
    if ((seconds_left <= margin)); then
        echo "error: The job has $seconds_left seconds left, and MARGIN_SECONDS keeps $margin of them for stopping." \
            "Raise --time, or lower MARGIN_SECONDS." >&2
        exit 2
    fi
    time_limit=(--time-limit $((seconds_left - margin)))
elif [[ -z $end_time ]]; then
    echo "error: squeue does not list job $job, so its end time is unknown. Unset any SQUEUE_* filters." >&2
    exit 2
fi

# Since Slurm 22.05, srun does not inherit --cpus-per-task from sbatch.
srun --kill-on-bad-exit --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" \
    bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' accelerate \
    --config_file launch_configs/multi_node.yaml \
    --num_machines "$SLURM_JOB_NUM_NODES" \
    --num_processes $((SLURM_JOB_NUM_NODES * ranks_per_node)) \
    --main_process_ip "${hosts%%$'\n'*}" \
    --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
    train.py "$@" --output "$run" ${time_limit[@]+"${time_limit[@]}"}

# A failure has ended the script by now. So has a signal: SLURM itself requeues a job that it preempts, and one that
# was cancelled must stay so.
if [[ $(python -c 'import json, sys; print(json.load(sys.stdin)["status"])' <"$run/summary.json") == stopped ]]; then
    scontrol requeue "$job"
fi
