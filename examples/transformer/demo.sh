#!/usr/bin/env bash
# Trains a small GPT-2 on two ranks with unequal data. Arguments go to the trainer.
set -euo pipefail

echo "Rank 0 reads Lockstep's licence, and rank 1 the trainer's source code, which is longer."
exec tools/cli/lockstep run --nproc=2 -- "$PWD/examples/transformer/train" \
  --model=tiny --data="$PWD/LICENSE,$PWD/examples/transformer/sources.txt" --deal=files \
  --seq_len=64 --batch_size=8 --epochs=3 \
  --lr=3e-3 --min_lr=3e-4 --schedule=cosine --warmup_steps=10 --beta2=0.95 "$@"
