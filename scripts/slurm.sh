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
srun torchrun --nnodes "$SLURM_NNODES" --nproc_per_node gpu --max-restarts 3 \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29500" main.py "$@" &
step=$!

requeue() {
  # Without --batch this reaches the step and not this script. torchrun passes it on to the ranks.
  scancel --signal=TERM "$SLURM_JOB_ID"
  wait "$step"
  scontrol requeue "$SLURM_JOB_ID"
  exit 0
}
trap requeue USR1
wait "$step"
