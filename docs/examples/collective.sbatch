#!/bin/bash
#SBATCH --nodes=16 --ntasks-per-node=8 --time=4:00:00
#
# Warms every node's cache, trains with collective writes, and flushes. The cache must outlive the job, and
# `srun --mpi=list` must offer pmix.
set -eu
source=/shared/project mount=/tmp/$USER/project cache=/scratch/$USER/stoker
on_each_node() { exec srun --overlap --mpi=pmix --ntasks="$SLURM_NNODES" --ntasks-per-node=1 "$@"; }

# Slurm ends a step's processes with the step, so the daemons stay in the foreground of their own.
(on_each_node mkdir -p "$mount" "$cache")
on_each_node stoker mount "$source" "$mount" --foreground --writes collective --cache-dir "$cache" &
mounts=$!
(on_each_node timeout 60 sh -c 'until stoker status "$0" >/dev/null 2>&1; do sleep 1; done' "$mount")

(on_each_node stoker-mpi warm "$mount/data")
on_each_node stoker-mpi flush "$mount" --writers 4 --follow &
flusher=$!

# The step's own limit leaves ten minutes for the last flush.
status=0
srun --overlap --time=3:50:00 python train.py --data "$mount/data" --out "$mount/run" || status=$?

kill -USR1 "$flusher" # a last round
wait "$flusher" || (on_each_node stoker-mpi flush "$mount")
(on_each_node stoker unmount "$mount")
wait "$mounts"
exit "$status"
