#!/usr/bin/env bash
# sbatch scripts/slurm.sh --cfg configs/vit_naflex.yaml --data-path /data/imagenet --output /shared/runs
#
# Five minutes before the time limit, the run checkpoints and the job queues itself again.
#SBATCH --job-name=vitkiln
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=96
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
port=$((20000 + SLURM_JOB_ID % 10000)) # Jobs may share a node.

# Runs on each node. When torchrun is signalled, it kills the ranks 30 seconds later, which may be too soon for a
# checkpoint. So the ranks are signalled first, and get four minutes.
launch() {
  torchrun "$@" &
  agent=$!
  stop() {
    ranks=$(pgrep -P "$agent")
    kill -TERM $ranks 2>/dev/null
    SECONDS=0
    for rank in $ranks; do
      while kill -0 "$rank" 2>/dev/null && ((SECONDS < 240)); do sleep 0.1; done
    done
    kill -TERM "$agent" 2>/dev/null
    wait "$agent"
    exit
  }
  trap stop TERM URG
  wait "$agent"
}
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" bash -c "$(declare -f launch)"'; launch "$@"' launch \
  --nnodes "$SLURM_NNODES" --nproc_per_node "${SLURM_GPUS_ON_NODE:-1}" --max-restarts 3 \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:$port" main.py "$@" &
step=$!

requeue() {
  # Without --batch this reaches the step and not this script. Some clusters signal each of the step's processes, and
  # all but `launch` ignore SIGURG.
  scancel --signal=URG "$SLURM_JOB_ID"
  wait "$step"
  scontrol requeue "$SLURM_JOB_ID"
  exit 0
}
trap requeue USR1
# Pre-emption and scancel signal the step themselves. The job must last until it has checkpointed.
trap 'wait "$step"; exit' TERM
wait "$step"
