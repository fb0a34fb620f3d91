#!/usr/bin/env bash
# Trains on this machine, and resumes by itself when a rank fails. Run it again to continue a run that was stopped.
#
#   launch/single_node.sh output_dir=runs/mine [KEY=VALUE...]
#
# NPROC_PER_NODE  ranks; by default one for each GPU, or one where there is no GPU
# MAX_RESTARTS    restarts after a failure (3)
# STOP_SECONDS    how long the ranks may take to save after a signal (120)
set -euo pipefail

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${STOP_SECONDS:-120}"
# With exec, a signal to this script reaches torchrun, which passes it on to the ranks.
exec torchrun --standalone \
    --nproc-per-node "${NPROC_PER_NODE:-$(python -c 'import torch; print(torch.accelerator.device_count() or 1)')}" \
    --max-restarts "${MAX_RESTARTS:-3}" \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    -m ftkit.run resume=auto "$@"
