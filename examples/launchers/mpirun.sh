#!/usr/bin/env bash
# Open MPI's mpirun, made fit for a job that must save before it ends:
#
#     mpirun.sh -n 2 motley train job.toml --out run --resume
#
# On Ctrl-C or SIGTERM, mpirun kills its tasks within a second or two. SIGUSR1 it only passes on, and
# the job then saves and ends. So this script turns the first of those signals into SIGUSR1. A second
# one reaches mpirun as SIGTERM.
set -u

export MOTLEY_SECRET=${MOTLEY_SECRET:-$(head -c 32 /dev/urandom | base64)}

# Job control puts mpirun in a process group of its own, which the terminal's Ctrl-C does not reach.
set -m
# Without `--bind-to none`, each of two tasks would get one core for all its threads.
mpirun --bind-to none -x MOTLEY_SECRET "$@" </dev/null &
mpirun=$!
set +m

signal=USR1
trap 'kill -$signal $mpirun; signal=TERM' INT TERM HUP USR1

# A signal ends the wait, but not mpirun.
while kill -0 "$mpirun" 2>/dev/null; do wait "$mpirun"; done
wait "$mpirun"
