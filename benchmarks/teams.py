"""One batch on two ranks, beside one rank and PyTorch. These are groups of targets.py."""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import slow_link
from measure import Job
from rows import ROUNDS, Row, pair, ratios, run_engine

LLAMA = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


@contextmanager
def flags_for(config: dict[str, object]) -> Iterator[list[str]]:
    """Those that the trainer and the peers share."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        path.write_text(json.dumps(config))
        yield [f"--model={path}", "--batch_size=1", "--lr=1e-4", "--weight_decay=0", "--clip=0"]


def trainer(ranks: int, *flags: str) -> Job:
    command = [os.environ["TRAIN"], "--data=mock", "--fused=false", "--sample_tokens=0", *flags]
    return Job(command, ranks, threads=1, device="cpu")


def take_turns(jobs: dict[str, Job], steps: int) -> dict[str, list[float]]:
    rounds = [{name: job.step_seconds(steps) for name, job in jobs.items()} for _ in range(ROUNDS)]
    return {name: [each[name] for each in rounds] for name in jobs}


def faster(
    work: str, times: dict[str, list[float]], ours: str, other: str, least: float | None
) -> Row:
    own, theirs = (statistics.median(times[name]) for name in (ours, other))
    figures = f"{own:.2f} s, {other} {theirs:.2f} s"
    return Row(work, figures, ratios(times[other], times[ours]), "its speed", least)


def tensor(_: argparse.Namespace) -> Iterator[Row]:
    with flags_for(LLAMA) as flags:
        flags.append("--seq_len=512")
        peer = [sys.executable, "-B", "benchmarks/torch_train.py", "tensor", "cpu", *flags]
        jobs = {
            "cut": trainer(2, *flags, "--tensor_parallel=2"),
            "repeated": trainer(2, *flags, "--tensor_parallel=2", "--sequence_parallel=false"),
            "one rank": trainer(1, *flags),
            "`parallelize_module`": Job(peer, 2, threads=1, device="cpu"),
        }
        times = take_turns(jobs, steps=3)
    yield faster("512 tokens, tensor parallel", times, "cut", "one rank", 1.7)
    yield faster("", times, "cut", "`parallelize_module`", 1)
    yield faster("The same, without sequence parallelism", times, "repeated", "one rank", None)
    yield faster("", times, "repeated", "`parallelize_module`", None)
    costs = run_engine("cuts")
    extra = 1e6 * statistics.median(
        a - b for a, b in zip(costs["cut"], costs["whole"], strict=True)
    )
    verdict = "met" if extra <= 3 else "**missed**"
    figures, _ratios = pair(costs, "cut", "whole", "µs")
    yield Row(
        "An operator on a tiny cut tensor",
        figures,
        [],
        f"{extra:.1f} µs more",
        verdict=f"at most 3 µs: {verdict}",
    )


def context(_: argparse.Namespace) -> Iterator[Row]:
    """Activations are the peak, less that with 16 tokens. A step takes minutes, so one is timed."""
    seconds, activations = {}, {}
    with flags_for(LLAMA) as flags:
        for name, ranks in [("cut", 2), ("one rank", 1)]:
            long, short = (
                trainer(
                    ranks, *flags, f"--context_parallel={ranks}", f"--seq_len={tokens}"
                ).metrics(1)[0]
                for tokens in (8192, 16)
            )
            seconds[name] = [long["step_s"]]
            activations[name] = (long["peak_memory_bytes"] - short["peak_memory_bytes"]) / 2**20
    yield faster("8,192 tokens, context parallel", seconds, "cut", "one rank", 1.7)
    own, theirs = activations.values()
    figures = f"{own:,.0f} MiB on each, one rank {theirs:,.0f} MiB"
    yield Row("", figures, [own / theirs], "its activations", most=0.6)


def pipeline(_: argparse.Namespace) -> Iterator[Row]:
    narrow = {"hidden_size": 512, "intermediate_size": 1408, "tie_word_embeddings": False}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8}
    with flags_for(LLAMA | narrow | heads) as flags, slow_link.linked_hosts() as hosts:
        flags += ["--seq_len=256", "--accumulate=8"]
        stages = [*flags, "--pipeline_parallel=2"]
        peer = [sys.executable, "-B", "benchmarks/torch_pipeline.py", *flags]
        jobs = {
            "1F1B": trainer(2, *stages),
            "one rank": trainer(1, *flags),
            "zero-bubble": trainer(2, *stages, "--pipeline_schedule=zero_bubble"),
            "`torch.distributed.pipelining`": Job(peer, 2, threads=1, device="cpu"),
            "apart": trainer(2, *stages).on(hosts),
        }
        with slow_link.limited(hosts, 200e6 / 8):
            times = take_turns(jobs, steps=3)
        few, many = (
            trainer(2, *stages, f"--accumulate={count}").metrics(1)[0]["peak_memory_bytes"] / 2**20
            for count in (8, 80)
        )
    # Half of the work, and a bubble of one micro-batch in eight.
    times["predicted"] = [seconds / 2 * 9 / 8 for seconds in times["one rank"]]
    own, predicted, apart = (
        statistics.median(times[name]) for name in ["1F1B", "predicted", "apart"]
    )
    figures = f"{own:.2f} s, predicted {predicted:.2f} s"
    yield Row("1F1B", figures, ratios(times["1F1B"], times["predicted"]), "that time", most=1.05)
    yield faster("", times, "1F1B", "`torch.distributed.pipelining`", 1)
    yield faster("Zero-bubble", times, "zero-bubble", "one rank", 1.85)
    figures = f"{many:,.0f} MiB, with 8 {few:,.0f} MiB"
    yield Row("1F1B, 80 micro-batches", figures, [many / few], "the memory", most=1.02)
    figures = f"{apart:.2f} s, one host {own:.2f} s"
    yield Row(
        "1F1B, two hosts at 200 Mbit/s",
        figures,
        ratios(times["apart"], times["1F1B"]),
        "its time",
        most=1.1,
    )
    simulated = run_engine("bubbles")
    for name, divisor in [("GPipe", 1), ("1F1B", 1), ("interleaved", 2), ("zero-bubble", 3)]:
        published = 15 / 64 / divisor
        figures = f"a bubble of {simulated[name][0]:.4f}, published {published:.4f}"
        work = f"Simulated, 16 stages and 64 micro-batches: {name}"
        yield Row(work, figures, [simulated[name][0] / published], "that", most=1)
