#!/usr/bin/env bash
# Usage: sequencer.sh LAUNCHER PROGRAM
set -euo pipefail

echo "| Ranks | A round (µs) | First step | Steady step | With 120 blocks | With 8 micro-batches |"
echo "|---|---|---|---|---|---|"
for ranks in 2 4 8 16; do
  timeout 300 "$1" run --nproc="$ranks" -- "$2" | grep -o '|.*'
done
