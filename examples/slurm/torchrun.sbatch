#!/bin/bash
# One torchrun on each node, which starts a process for each GPU:
#   sbatch examples/slurm/torchrun.sbatch examples/torchrun/allreduce.py

#SBATCH --job-name=allreduce
#SBATCH --nodes=2 --ntasks-per-node=1
#SBATCH --gpus-per-node=2
#SBATCH --time=0-00:10:00
#SBATCH --output=%x-%j.out

set -euo pipefail
master=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
echo "the master is $master"

srun --kill-on-bad-exit=1 --wait=60 torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$SLURM_GPUS_PER_NODE" \
    --rdzv-id "$SLURM_JOB_ID" --rdzv-backend c10d --rdzv-endpoint "$master:${PORT:-29500}" "$@"
