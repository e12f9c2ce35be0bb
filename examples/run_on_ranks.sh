#!/usr/bin/env bash
# Usage: run_on_ranks.sh LAUNCHER RANKS PROGRAM
# Each example checks its own result, so running it is the test.
set -euo pipefail

exec timeout 120 "$1" run --nproc="$2" -- "$3"
