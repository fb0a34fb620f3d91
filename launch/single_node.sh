#!/usr/bin/env bash
# Trains on this machine, and resumes by itself when a rank fails. Run it again to continue a run that was stopped.
#
#   launch/single_node.sh output_dir=runs/mine [KEY=VALUE...]
#
# `ftkit launch --help` lists the variables that apply, such as NPROC_PER_NODE and MAX_RESTARTS.
set -euo pipefail

# With exec, a signal to this script reaches the launcher, which passes it on to the ranks.
exec python -m ftkit.cli.main launch --nnodes 1 "$@"
