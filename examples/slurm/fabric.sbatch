#!/bin/bash
# A task for each device, which is how Lightning wants it:
#   sbatch examples/slurm/fabric.sbatch examples/slurm/fit.py

#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gres=gpu:2
#SBATCH --time=10
#SBATCH --output=fabric-%j.out

srun python "$@"
