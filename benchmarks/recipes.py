"""FP8, 1-bit Adam and Muon. These are groups of targets.py."""

import argparse
import functools
import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import slow_link
from measure import Job, JobError
from rows import Row, pair, ratios, run_engine
from teams import flags_for, trainer

STEPS = 2000
RECIPE = [
    "--model=tiny",
    "--seq_len=64",
    "--batch_size=6",
    "--lr=1e-3",
    "--min_lr=1e-4",
    "--schedule=cosine",
    "--warmup_steps=100",
    "--beta2=0.99",
    "--weight_decay=0.1",
    "--clip=1",
    "--sample_tokens=0",
    "--save=false",
]
ELEVEN_MILLION = {
    "model_type": "gpt2",
    "vocab_size": 256,
    "n_positions": 256,
    "n_embd": 384,
    "n_layer": 6,
    "n_head": 6,
}


@functools.cache
def shakespeare(text: Path | None, *flags: str, steps: int = STEPS) -> list[dict[str, float]]:
    """The metrics of the recipe in docs/trainer.md. The last line has the validation loss."""
    if text is None:
        raise JobError("it needs --shakespeare, the text of Tiny Shakespeare")
    with tempfile.TemporaryDirectory() as folder:
        whole = text.read_bytes()
        Path(folder, "train").write_bytes(whole[: len(whole) * 9 // 10])
        Path(folder, "val").write_bytes(whole[len(whole) * 9 // 10 :])
        data = [f"--data={folder}/train", f"--val_data={folder}/val"]
        return Job(
            [os.environ["TRAIN"], *RECIPE, *data, *flags], 2, threads=1, device="cpu"
        ).all_metrics(steps)


def loss_row(work: str, own: float, other: str, theirs: float, within: float) -> Row:
    verdict = f"within {within:g}: {'met' if own <= theirs + within else '**missed**'}"
    return Row(
        work, f"{own:.3f}, {other} {theirs:.3f}", [], f"{own - theirs:+.3f}", verdict=verdict
    )


def fp8(options: argparse.Namespace) -> Iterator[Row]:
    own, theirs = (
        shakespeare(options.shakespeare, f"--precision={name}")[-1]["val_loss"]
        for name in ["fp8", "bf16"]
    )
    yield loss_row("FP8: validation loss", own, "bf16", theirs, 0.03)
    figures = pair(run_engine("fp8"), "fp8", "bf16", "KiB")
    yield Row("FP8: a block's gathered bytes", *figures, "bf16's", most=0.51)


def one_bit(options: argparse.Namespace) -> Iterator[Row]:
    after = STEPS * 15 // 100
    own = shakespeare(
        options.shakespeare, "--replicas=2", "--optimizer=onebit_adam", f"--onebit_after={after}"
    )
    adamw = shakespeare(options.shakespeare)[-1]["val_loss"]
    yield loss_row("1-bit Adam: validation loss", own[-1]["val_loss"], "AdamW", adamw, 0.05)
    before, later = (own[step]["replica_traffic_bytes"] for step in (after - 1, after))
    figures = f"{later:,.0f} bytes, before {before:,.0f}"
    yield Row("1-bit Adam: sent between replicas in a step", figures, [before / later], "fewer", 25)
    with (
        flags_for(ELEVEN_MILLION) as flags,
        slow_link.linked_hosts() as hosts,
        slow_link.limited(hosts, 100e6 / 8),
    ):
        flags += [
            "--seq_len=128",
            "--clip=1",
            "--replicas=2",
            "--optimizer=onebit_adam",
            "--onebit_after=5",
        ]
        seconds = [line["step_s"] for line in trainer(2, *flags).on(hosts).metrics(7)]
    slow, fast = seconds[:3], seconds[4:]
    figures = f"{statistics.median(fast):.2f} s, uncompressed {statistics.median(slow):.2f} s"
    yield Row(
        "1-bit Adam: 11M parameters, 128 tokens, two hosts at 100 Mbit/s",
        figures,
        ratios(slow, fast),
        "its speed",
        5,
    )


def muon(options: argparse.Namespace) -> Iterator[Row]:
    own = shakespeare(options.shakespeare, "--optimizer=muon", steps=STEPS * 7 // 10)[-1][
        "val_loss"
    ]
    adamw = shakespeare(options.shakespeare)[-1]["val_loss"]
    yield loss_row("Muon: validation loss in 0.7× the steps", own, "AdamW", adamw, 0)
    times = {str(ranks): run_engine("muon", ranks)["step"] for ranks in (2, 1)}
    yield Row("Muon's step on two ranks", *pair(times, "2", "1", "ms"), "one rank's time", most=0.6)
