#!/usr/bin/env bash
# Any recipe on any number of nodes. From the repository's root, with its environment active:
#
#   sbatch --nodes 2 --gpus-per-node 8 --cpus-per-task 64 --mem 0 --time 4:00:00 \
#       launch/slurm.sbatch train_ming_fsdp.py --load ... --data-path ... --save ...
#
# The job checkpoints and requeues itself when its time runs short or it is preempted. It does not
# after finishing, failing or being cancelled. LAUNCHER=launch/ascend.sh picks NPUs.
#
#SBATCH --job-name=plainloop
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -uo pipefail

launcher=${LAUNCHER:-launch/node.sh}
if [[ ! -x $launcher ]]; then
    echo "error: there is no $launcher in $PWD. Submit from the repository's root, or set LAUNCHER." >&2
    exit 2
fi

# Rank 0 looks here for `stop`, and leaves `outcome`: finished, interrupted or failed. A file
# rather than a signal, since a signalled torchrun may kill its workers before they have saved.
export PLAINLOOP_JOB_FOLDER=$PWD/.plainloop-job-$SLURM_JOB_ID
rm -rf "$PLAINLOOP_JOB_FOLDER"
mkdir "$PLAINLOOP_JOB_FOLDER" || exit 1
trap 'rm -rf "$PLAINLOOP_JOB_FOLDER"' EXIT
trap 'touch "$PLAINLOOP_JOB_FOLDER/stop"' USR1 TERM

export NODES=$SLURM_JOB_NUM_NODES
export HEAD=${HEAD:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
export PEER=${PEER:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | tail -n 1)}
export PORT=${PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export JOB_ID=$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}

# srun inherits sbatch's --export, which could hide the variables above, so that each node would train alone.
# Without --wait 0, a site's WaitTime would kill a node that is still saving once another has ended.
# Some slurm releases do not hand --cpus-per-task on to srun. The inner shell expands its own variables.
# shellcheck disable=SC2016
srun --export ALL --wait 0 --kill-on-bad-exit ${SLURM_CPUS_PER_TASK:+--cpus-per-task "$SLURM_CPUS_PER_TASK"} \
    bash -c 'IS_HEAD=$((SLURM_NODEID == 0)) exec "$@"' bash "$launcher" "$@" &
step=$!
until wait "$step"; status=$?; ! kill -0 "$step" 2>/dev/null; do :; done # a trapped signal ends `wait` early

outcome=$(cat "$PLAINLOOP_JOB_FOLDER/outcome" 2>/dev/null)
job=$(scontrol show job "$SLURM_JOB_ID")

should_requeue() {
    if [[ $job == *Reason=TimeLimit* ]]; then
        [[ -e $PLAINLOOP_JOB_FOLDER/progress ]] # without a checkpoint, the next attempt would end the same way
    else
        # A cancelled job is no longer RUNNING, and neither is one that slurm is requeueing by itself.
        # A job that is preempted during start-up ends before it can leave an outcome.
        [[ $job == *JobState=RUNNING* ]] && [[ $outcome == interrupted || $job == *PreemptTime=[0-9]* ]]
    fi
}

if [[ $outcome == finished ]]; then
    exit 0
elif [[ $outcome == failed ]]; then
    exit 1
elif should_requeue; then
    echo "Requeueing job $SLURM_JOB_ID."
    rm -rf "$PLAINLOOP_JOB_FOLDER"
    scontrol requeue "$SLURM_JOB_ID"
else
    exit "$status"
fi
