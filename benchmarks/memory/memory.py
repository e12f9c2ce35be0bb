"""Measures the trainer's peak memory per rank on the CPU, over that of a bare process.

A bare process is the same command with a model of next to no parameters. The mode `strategies`
trains with AdamW in fp32 and compares with ZeRO's formula. The mode `build` only builds gpt2-xl.
The mode `nvme` trains it with its state in --offload_dir, and sums the ranks' whole peaks.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

FLOAT_BYTES = 4
DEADLINE_S = 1800

# Per parameter, with AdamW in fp32: 4 for itself, 4 for its gradient and 8 for its moments.
STATE_BYTES = 16
SHARDED_BYTES = {"ddp": 0, "zero1": 8, "zero2": 12, "zero3": 16}


@dataclasses.dataclass(frozen=True)
class Shape:
    vocab_size: int
    n_positions: int
    n_embd: int
    n_layer: int
    n_head: int

    def unit_sizes(self) -> list[int]:
        """In parameters. The root has both embeddings and the last norm."""
        root = (self.vocab_size + self.n_positions + 2) * self.n_embd
        block = 12 * self.n_embd**2 + 13 * self.n_embd
        return [root] + [block] * self.n_layer


BARE = Shape(vocab_size=256, n_positions=16, n_embd=8, n_layer=1, n_head=1)
# Its state dwarfs its activations.
DEEP = Shape(vocab_size=256, n_positions=16, n_embd=512, n_layer=24, n_head=8)
GPT2_XL = Shape(vocab_size=50257, n_positions=1024, n_embd=1600, n_layer=48, n_head=25)


@dataclasses.dataclass(frozen=True)
class Row:
    label: str
    bare: int
    over_bare: int
    expected: int


def peaks(shape: Shape, ranks: int, flags: Sequence[str]) -> list[int]:
    with tempfile.NamedTemporaryFile("w") as config:
        json.dump(dataclasses.asdict(shape), config)
        config.flush()
        return peaks_of(ranks, [f"--model={config.name}", "--dropout=0", *flags])


def peaks_of(ranks: int, flags: Sequence[str]) -> list[int]:
    """Each rank's peak resident bytes."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *(os.environ["LOCKSTEP"], "run", f"--nproc={ranks}", "--"),
            *(sys.executable, "-B", str(Path(__file__).with_name("record_peak.py")), folder),
            *(os.environ["TRAIN"], "--data=mock", *flags),
        ]
        env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        job = subprocess.run(
            command, env=env, stdout=subprocess.DEVNULL, timeout=DEADLINE_S, check=False
        )
        if job.returncode != 0:
            sys.exit(f"the trainer failed on {ranks} ranks with {' '.join(flags)}")
        return [int(Path(folder, str(rank)).read_text()) for rank in range(ranks)]


def zero_formula(parameters: int, strategy: str, shards: int) -> int:
    sharded = SHARDED_BYTES[strategy]
    return parameters * (STATE_BYTES - sharded) + parameters * sharded // shards


def measure_strategy(shape: Shape, ranks: int, strategy: str, replicas: int = 1) -> Row:
    """Of the rank with the highest peak."""
    flags = [f"--strategy={strategy}", f"--replicas={replicas}", "--batch_size=1", "--steps=2"]
    bare = max(peaks(BARE, ranks, flags))
    shards = ranks // replicas
    layout = f"{replicas} × {shards}" if replicas > 1 else str(ranks)
    formula = zero_formula(sum(shape.unit_sizes()), strategy, shards)
    return Row(f"{strategy} on {layout}", bare, max(peaks(shape, ranks, flags)) - bare, formula)


def measure_strategies(shape: Shape) -> Iterator[Row]:
    for ranks in (2, 4):
        for strategy in SHARDED_BYTES:
            yield measure_strategy(shape, ranks, strategy)
    yield measure_strategy(shape, 4, "zero3", replicas=2)


def measure_build(shape: Shape, ranks: int) -> Iterator[Row]:
    """The limit is a rank's shard of the parameters, and two of the largest unit."""
    # Plain SGD has no state, which would be no part of building the model.
    flags = ["--steps=0", "--optimizer=sgd"]
    units = shape.unit_sizes()
    limit = FLOAT_BYTES * (sum(units) // ranks + 2 * max(units))
    pairs = zip(peaks(BARE, ranks, flags), peaks(shape, ranks, flags), strict=True)
    for rank, (bare, peak) in enumerate(pairs):
        yield Row(str(rank), bare, peak - bare, limit)


def print_table(shape: Shape, label: str, expected: str, rows: Iterator[Row]) -> None:
    print(f"{shape}: {sum(shape.unit_sizes()) / 1e6:.1f}M parameters\n")
    print(f"| {label} | Bare (MiB) | Peak over bare (MiB) | {expected} (MiB) | Ratio |")
    print("|---|---|---|---|---|", flush=True)
    for row in rows:
        sizes = " | ".join(
            f"{size / 2**20:.0f}" for size in (row.bare, row.over_bare, row.expected)
        )
        print(f"| {row.label} | {sizes} | {row.over_bare / row.expected:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    modes = ["strategies", "build", "nvme"]
    parser.add_argument("mode", nargs="?", choices=modes, default="strategies")
    parser.add_argument("--offload_dir", default=tempfile.gettempdir(), help="an absolute path")
    options = parser.parse_args()
    if options.mode == "strategies":
        print_table(DEEP, "Strategy and ranks", "ZeRO's formula", measure_strategies(DEEP))
    elif options.mode == "build":
        print_table(GPT2_XL, "Rank", "Limit", measure_build(GPT2_XL, ranks=4))
    else:
        flags = ["--model=gpt2-xl", "--seq_len=64", "--batch_size=1", "--steps=3", "--offload=nvme"]
        total = sum(peaks_of(2, [*flags, f"--offload_dir={options.offload_dir}"]))
        print(f"gpt2-xl on two ranks: {total / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
