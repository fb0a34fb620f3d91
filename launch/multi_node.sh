#!/usr/bin/env bash
# Trains on several machines, and resumes by itself when a rank fails or a machine is replaced. Run the same command on
# each of them:
#
#   NNODES=2 HEAD_NODE=node0 launch/multi_node.sh output_dir=/shared/runs/mine [KEY=VALUE...]
#
# `ftkit launch --help` lists the other variables that apply, such as NPROC_PER_NODE and NODE_ADDRESS.
set -euo pipefail

if [[ -z "${NNODES:-}" ]]; then
    echo "error: Set NNODES to the number of machines." >&2
    exit 2
fi
# With exec, a signal to this script reaches the launcher, which passes it on to the ranks.
exec python -m ftkit.cli.main launch "$@"
