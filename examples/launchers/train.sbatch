#!/usr/bin/env bash
# Trains on all the GPUs of a SLURM allocation:
#
#     sbatch --nodes 2 --gpus-per-node 4 train.sbatch --model M --data FILE --out run
#
# Only the first node reads the model and the data, and writes the run folder.
#SBATCH --job-name=motley
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
# Two minutes before the time limit every task gets SIGTERM, so the job saves.
#SBATCH --signal=TERM@120
set -u

# srun hands both to every task. The port keeps apart jobs that share a node.
MOTLEY_SECRET=$(head -c 32 /dev/urandom | base64)
export MOTLEY_SECRET MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

for _ in 1 2 3 4 5; do
    srun motley train "$@" --resume
    status=$?
    # srun gives the worst status of its tasks: 75 after a fault, and more if one was killed.
    ((status >= 75)) || break
done
exit "$status"
