"""Measures Lockstep against each of its targets for speed and memory, on two CPU ranks."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import compare
from chart import bar_charts
from compare import OURS, SMALL, Result
from experts import experts
from hiding import disk, link, save, two_by_two
from measure import JobError
from recipes import fp8, muon, one_bit
from rows import ROUNDS, Row, pair, ratios, run_engine
from teams import context, pipeline, tensor

NAMES = {
    OURS: "Lockstep",
    "gloo": "Lockstep on Gloo",
    "fsdp2": "FSDP2",
    "deepspeed": "DeepSpeed ZeRO-3",
    "ddp": "DDP",
    "floor": "Floor",
    "unfused": "unfused",
    "transformers": "transformers",
}


def speed(
    work: str, results: dict[str, Result], peer: str, least: float | None = None, ours: str = OURS
) -> Row:
    own, theirs = results[ours].step_seconds, results[peer].step_seconds
    figures = f"{statistics.median(own):.2f} s, {NAMES[peer]} {statistics.median(theirs):.2f} s"
    return Row(work, figures, ratios(theirs, own), "its speed", least)


def memory(work: str, results: dict[str, Result], peer: str, most: float) -> Row:
    own, theirs = results[OURS], results[peer]
    figures = f"{own.mebibytes():,.0f} MiB, {NAMES[peer]} {theirs.mebibytes():,.0f} MiB"
    return Row(work, figures, ratios(own.peak_bytes, theirs.peak_bytes), "its memory", most=most)


def run_compare(*arguments: str) -> dict[str, Result]:
    flags = compare.parse_flags([f"--rounds={ROUNDS}", *arguments])
    with tempfile.TemporaryDirectory() as folder:
        return compare.measure(compare.make_jobs(flags, Path(folder)), flags)


def gpt2(options: argparse.Namespace) -> Iterator[Row]:
    more = ["deepspeed", f"--deepspeed={options.deepspeed}"] if options.deepspeed else []
    results = run_compare(
        "--memory_of", OURS, "fsdp2", "ddp", "--peers", "gloo", "fsdp2", "ddp", "floor", *more
    )
    work = "GPT-2 124M, 1 × 128 tokens"
    yield speed(work, results, "fsdp2", 2.7)
    yield speed("", results, "ddp", 1)
    if options.deepspeed:
        yield speed("", results, "deepspeed")
    floor = speed("", results, "floor")
    yield Row("", floor.figures, [1 / ratio for ratio in floor.ratios], "its time", most=1.15)
    yield memory("The same, peak memory", results, "fsdp2", 0.65)
    yield speed("The same, on Gloo", results, "fsdp2", 2, ours="gloo")
    if options.chart:
        seconds = {
            NAMES[name]: statistics.median(one.step_seconds) for name, one in results.items()
        }
        peaks = {NAMES[name]: one.mebibytes() for name, one in results.items() if one.peak_bytes}
        options.chart.write_text(bar_charts({"Step (s)": seconds, "Peak memory (MiB)": peaks}))


def long(_: argparse.Namespace) -> Iterator[Row]:
    results = run_compare("--seq_len=1024", "--steps=2", "--memory_of", "--peers", "fsdp2", "ddp")
    yield speed("GPT-2 124M, 1 × 1,024 tokens", results, "fsdp2")
    yield speed("", results, "ddp")


def small(_: argparse.Namespace) -> Iterator[Row]:
    results = run_compare(*SMALL, "--steps=15", "--memory_of", "--peers", "fsdp2", "floor")
    yield speed("6 layers, width 384, 2 × 128 tokens", results, "fsdp2", 1.6)
    yield speed("", results, "floor")


def vocabulary(_: argparse.Namespace) -> Iterator[Row]:
    work = ["--llama=narrow", "--seq_len=4096", "--ranks=1", "--steps=2"]
    results = run_compare(*work, "--fused", "--peers", "unfused")
    yield speed("Width 128, 128,256 classes, 1 × 4,096 tokens", results, "unfused", 1.2)
    yield memory("", results, "unfused", 0.25)


def smollm2(_: argparse.Namespace) -> Iterator[Row]:
    work = ["--llama=smollm2", "--seq_len=1024", "--steps=2"]
    results = run_compare(*work, "--fused", "--peers", "transformers")
    yield speed("SmolLM2-135M's shape, 1 × 1,024 tokens", results, "transformers", 1.7)
    yield memory("", results, "transformers", 0.5)


def parts(_: argparse.Namespace) -> Iterator[Row]:
    join = pair(run_engine("join"), "inside", "without", "ms")
    yield Row("Even data inside a Join", *join, "the time without", most=1.02)
    figures = run_engine("collectives")
    for name in ["all_gather", "reduce_scatter"]:
        work = f"{name.replace('_', '-').capitalize()} of 64 MiB"
        yield Row(work, *pair(figures, name, "copy", "ms"), "a copy", most=2)
    depth = pair(run_engine("depth"), "240", "24", "µs")
    yield Row("240 tiny layers: time per layer", *depth, "that of 24", most=1.1)
    steps = pair(run_engine("steps"), "2000", "200", "KiB")
    yield Row("2,000 steps: a rank's memory", *steps, "that after 200", most=1.01)


def main(arguments: Sequence[str]) -> None:
    everything = [
        gpt2,
        long,
        small,
        vocabulary,
        smollm2,
        link,
        two_by_two,
        disk,
        save,
        parts,
        tensor,
        context,
        pipeline,
        experts,
    ]
    everything += [fp8, one_bit, muon]
    groups = {group.__name__: group for group in everything}
    here = Path(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=groups, default=list(groups))
    parser.add_argument("--deepspeed", type=here.joinpath, help="a Python that has DeepSpeed")
    parser.add_argument("--shakespeare", type=here.joinpath, help="the text of Tiny Shakespeare")
    parser.add_argument("--chart", type=here.joinpath, help="an SVG file to write")
    options = parser.parse_args(arguments)
    lines = ["| Work | Measured | Lockstep has | Target |", "|---|---|---|---|"]
    failures = []
    for name in options.only:
        try:
            lines += map(str, groups[name](options))
        except (JobError, subprocess.SubprocessError) as error:
            failures.append(f"{name} was not measured: {error}")
    print("", *lines, sep="\n")
    if not options.deepspeed:
        print("\nDeepSpeed was not measured: it needs --deepspeed.")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main(sys.argv[1:])
