#!/usr/bin/env bash
# Trains under SLURM, and continues after pre-emption, a node's failure or the time limit. With ftkit's environment
# active, or with CONTAINER_IMAGE set:
#
#   sbatch --nodes=2 --gpus-per-node=8 --time=4:00:00 launch/slurm.sbatch output_dir=/shared/runs/mine [KEY=VALUE...]
#
# CONTAINER_IMAGE    an image with ftkit in it, for the ranks to run in
# CONTAINER_RUNTIME  apptainer, singularity or pyxis (apptainer for a .sif file, else pyxis)
# CONTAINER_MOUNTS   the folders that the run needs besides the current one, as SOURCE:TARGET,SOURCE:TARGET
#
# The variables of `ftkit launch --help` apply too, such as MAX_RESTARTS and STOP_SECONDS.
#
#SBATCH --job-name=ftkit
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -euo pipefail

# The time limit is near, and SLURM does not requeue a job that reaches it. scancel signals the steps, not this shell.
out_of_time=0
trap 'out_of_time=1; scancel --signal=USR1 "$SLURM_JOB_ID" || true' USR1
# Pre-emption, scancel or a node's failure: SLURM signals the ranks itself. Stay until they have saved.
trap : TERM

HEAD_NODE="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"
export HEAD_NODE NNODES="$SLURM_JOB_NUM_NODES" JOB_ID="$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}"
export HEAD_PORT="${HEAD_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"

# The ranks create the file `new` here when they store work that no earlier start of this job had done.
export FTKIT_PROGRESS_DIR="$PWD/.ftkit-job-$SLURM_JOB_ID"
if ! mkdir -p "$FTKIT_PROGRESS_DIR"; then
    FTKIT_PROGRESS_DIR="$(mktemp -d)"
    echo "warning: $PWD is not writable, so only the first node's progress counts at the time limit." >&2
fi
rm -f "$FTKIT_PROGRESS_DIR/new"

finish() {
    rm -rf "$FTKIT_PROGRESS_DIR"
    exit "$1"
}

# A node that has saved and left must not get the others killed.
command=(srun --kill-on-bad-exit=0)
if [[ -n "${CONTAINER_IMAGE:-}" ]]; then
    mounts="$PWD:$PWD,$FTKIT_PROGRESS_DIR:$FTKIT_PROGRESS_DIR${CONTAINER_MOUNTS:+,$CONTAINER_MOUNTS}"
    runtime=pyxis
    [[ "$CONTAINER_IMAGE" == *.sif ]] && runtime=apptainer
    runtime="${CONTAINER_RUNTIME:-$runtime}"
    case "$runtime" in
    apptainer | singularity) command+=("$runtime" exec --nv --bind "$mounts" --pwd "$PWD" "$CONTAINER_IMAGE") ;;
    pyxis) command+=("--container-image=$CONTAINER_IMAGE" "--container-mounts=$mounts" "--container-workdir=$PWD") ;;
    *)
        echo "error: CONTAINER_RUNTIME=$runtime is not one of apptainer, singularity, pyxis." >&2
        finish 2
        ;;
    esac
fi

# In the background, since bash runs no trap while it waits for a command in the foreground.
"${command[@]}" python -m ftkit.cli.main launch "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do
    wait "$step" || true # a trap ends it early
done
status=0
wait "$step" || status=$?

((status == 0)) && finish 0

# A job that ends by itself within its pre-emption's grace time might count as failed, so it asks to be requeued too.
if [[ "$(scontrol show job "$SLURM_JOB_ID")" == *PreemptTime=[0-9]* ]]; then
    scontrol requeue "$SLURM_JOB_ID"
elif ((out_of_time && status != 2)); then # status 2 is a mistake, which the next start would meet again
    ls "$FTKIT_PROGRESS_DIR" >/dev/null # this makes NFS ask its server about files that other nodes have just created
    if [[ ! -e "$FTKIT_PROGRESS_DIR/new" ]]; then
        echo "error: The job reached its time limit with no new checkpoint, download or tokenised data, so it is not" \
            "requeued. Raise --time, of which the last five minutes are kept for saving." >&2
        finish 2
    fi
    scontrol requeue "$SLURM_JOB_ID"
else
    finish "$status"
fi
exit "$status"
