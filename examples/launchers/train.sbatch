#!/usr/bin/env bash
# Trains on all the GPUs of a SLURM allocation:
#
#     sbatch --nodes 2 --gpus-per-node 4 train.sbatch --model M --data FILE --out run
#
# Only the first node reads the model and the data, and writes the run folder.
#SBATCH --job-name=motley
#SBATCH --ntasks-per-node=1
# For each node. SLURM's defaults are one core and that core's share of the memory. Allow two cores
# for each GPU, and memory for what is offloaded. The same flags on sbatch's command line win.
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the time limit every task gets SIGUSR1, so the job ends its step and saves.
#SBATCH --signal=USR1@300
set -u

# srun hands both to every task. The port keeps apart jobs that share a node.
MOTLEY_SECRET=$(head -c 32 /dev/urandom | base64)
export MOTLEY_SECRET MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

# scancel and preemption signal this script too. It must outlive the save, and start nothing more.
is_cancelled=false
trap is_cancelled=true TERM

for _ in 1 2 3 4 5; do
    # Since SLURM 22.05, srun may not inherit the number of cores.
    srun --cpus-per-task="$SLURM_CPUS_PER_TASK" motley train "$@" --resume
    status=$?
    # srun gives the worst status of its tasks: 75 after a fault, and more if one was killed.
    if ((status < 75)) || $is_cancelled; then break; fi
done
exit "$status"
