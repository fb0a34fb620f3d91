#!/usr/bin/env bash
# Trains under SLURM, and continues after pre-emption, a node's failure or the time limit. With ftkit's environment
# active, from the folder that holds launch/:
#
#   sbatch --nodes=2 --gpus-per-node=8 --time=4:00:00 launch/slurm.sbatch output_dir=/shared/runs/mine [KEY=VALUE...]
#
# FTKIT_LAUNCH  the launch/ folder, when you submit from elsewhere. multi_node.sh's own variables apply too.
#
#SBATCH --job-name=ftkit
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -euo pipefail

HEAD_NODE="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"
export HEAD_NODE NNODES="$SLURM_JOB_NUM_NODES" JOB_ID="$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}"
export HEAD_PORT="${HEAD_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"

# The time limit is near, and SLURM does not requeue a job that reaches it. scancel signals the steps, not this shell.
out_of_time=0
trap 'out_of_time=1; scancel --signal=USR1 "$SLURM_JOB_ID" || true' USR1
# Pre-emption or scancel: SLURM signals the ranks itself. Stay until they have saved.
trap : TERM

# In the background, since bash runs no trap while it waits for a command in the foreground. SLURM runs a copy of this
# script, so its neighbours are not beside it. A node that has saved and left must not get the others killed.
srun --kill-on-bad-exit=0 "${FTKIT_LAUNCH:-$SLURM_SUBMIT_DIR/launch}/multi_node.sh" "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do
    wait "$step" || true # a trap ends it early
done
status=0
wait "$step" || status=$?

# A job that ends by itself within its pre-emption's grace time might count as failed, so it asks to be requeued too.
preempted() { [[ "$(scontrol show job "$SLURM_JOB_ID")" == *PreemptTime=[0-9]* ]]; }
if ((status != 0)) && { ((out_of_time)) || preempted; }; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
