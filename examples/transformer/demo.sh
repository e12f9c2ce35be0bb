#!/usr/bin/env bash
# Trains a small GPT-2 on two ranks with unequal data. Arguments go to the trainer.
set -euo pipefail

here=$PWD/examples/transformer
echo "Rank 0 reads Lockstep's licence, and rank 1 the trainer's source code, which is longer."
exec tools/cli/lockstep run --nproc=2 -- "$here/train" \
  --model=tiny --data="$here/licence.txt,$here/sources.txt" --deal=files \
  --seq_len=32 --batch_size=8 --steps=420 --save=false \
  --lr=1e-3 --min_lr=2e-4 --schedule=cosine --warmup_steps=20 --beta2=0.95 "$@"
