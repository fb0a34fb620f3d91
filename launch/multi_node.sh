#!/usr/bin/env bash
# Trains on several machines, and resumes by itself when a rank fails. Run the same command on each of them:
#
#   NNODES=2 HEAD_NODE=node0 launch/multi_node.sh output_dir=/shared/runs/mine [KEY=VALUE...]
#
# NNODES          how many machines
# HEAD_NODE       the host name of one of them, which all can reach; it hosts the rendezvous
# HEAD_PORT       a free port there (29400)
# JOB_ID          tells runs with the same head and port apart (ftkit)
# NPROC_PER_NODE  ranks on this machine; by default one for each GPU, or one where there is no GPU
# MAX_RESTARTS    restarts after a failure (3)
# STOP_SECONDS    how long the ranks may take to save after a signal (120)
# NODE_ADDRESS    this machine's address, where the others cannot reach it by its host name
set -euo pipefail

: "${NNODES:?must be the number of machines}" "${HEAD_NODE:?must be the host name of one of the machines}"
options=()
if [[ -n "${NODE_ADDRESS:-}" ]]; then
    is_head=0
    [[ "$NODE_ADDRESS" == "$HEAD_NODE" ]] && is_head=1
    options=(--local-addr "$NODE_ADDRESS" --rdzv-conf "is_host=$is_head")
fi

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${STOP_SECONDS:-120}"
# With exec, a signal to this script reaches torchrun, which passes it on to the ranks.
exec torchrun --nnodes "$NNODES" \
    --nproc-per-node "${NPROC_PER_NODE:-$(python -c 'import torch; print(torch.accelerator.device_count() or 1)')}" \
    --rdzv-backend c10d --rdzv-endpoint "$HEAD_NODE:${HEAD_PORT:-29400}" --rdzv-id "${JOB_ID:-ftkit}" \
    --max-restarts "${MAX_RESTARTS:-3}" \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    ${options[@]+"${options[@]}"} \
    -m ftkit.run resume=auto "$@"
