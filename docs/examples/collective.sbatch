#!/bin/bash
#SBATCH --nodes=16 --exclusive --time=4:00:00 --signal=TERM@600
#
# Ten minutes before the limit, train.py gets SIGTERM and can save. The cache directory must outlive the job.
srun --mpi=pmix --ntasks-per-node=1 stoker-mpi run /shared --in-place --stable data --writes collective \
  --cache-dir /local/stoker -- torchrun --nnodes="$SLURM_NNODES" --nproc-per-node=8 \
  --rdzv-backend=c10d --rdzv-endpoint="$(hostname)" train.py
