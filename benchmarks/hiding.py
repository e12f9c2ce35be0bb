"""How much of a link's, a disk's and a save's time shows. These are groups of targets.py."""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import compare
import slow_link
from compare import OURS, SMALL
from measure import Hosts, Job
from rows import ROUNDS, Row, pair, ratios, run_engine

# Of that model, in fp32.
ROOT_BYTES = 4 * (256 + 1024 + 2) * 384
BLOCKS_BYTES = 4 * 6 * (12 * 384**2 + 13 * 384)


def small_job(folder: str, *flags: str) -> Job:
    return compare.make_jobs(compare.parse_flags([*SMALL, *flags]), Path(folder))[OURS]


def bytes_a_step(job: Job, hosts: Hosts, steps: int) -> float:
    """That the first host sends. The difference between two runs leaves out the start."""
    sent = []
    for count in (1, 1 + steps):
        before = slow_link.bytes_sent(hosts)
        job.on(hosts).metrics(count)
        sent.append(slow_link.bytes_sent(hosts) - before)
    return (sent[1] - sent[0]) / steps


def link(_: argparse.Namespace) -> Iterator[Row]:
    """Compute is a step on one host, and the link's rate makes the transfer take as long."""
    steps = 15
    with tempfile.TemporaryDirectory() as folder, slow_link.linked_hosts() as hosts:
        together = small_job(folder)
        apart = together.on(hosts)
        step_bytes = bytes_a_step(together, hosts, steps)
        compute, free, slow = [], [], []
        for _round in range(ROUNDS):
            compute.append(together.step_seconds(steps))
            free.append(apart.step_seconds(steps))
            with slow_link.limited(hosts, step_bytes / compute[-1]):
                slow.append(apart.step_seconds(steps))
    seconds = statistics.median(compute)
    work = f"The same, two hosts at {step_bytes / seconds * 8e-9:.1f} Gbit/s"
    figures = f"{statistics.median(slow):.2f} s, transfer and compute {seconds:.2f} s each"
    yield Row(work, figures, ratios(slow, compute), "either", most=1.3)
    figures = f"{statistics.median(slow):.2f} s, with no limit {statistics.median(free):.2f} s"
    yield Row("", figures, ratios(slow, free), "that")


def two_by_two(_: argparse.Namespace) -> Iterator[Row]:
    """Under ZeRO-2, a step has one gather and one reduce of everything."""
    with tempfile.TemporaryDirectory() as folder, slow_link.linked_hosts() as hosts:
        job = small_job(folder, "--ranks=4", "--trainer_flag=--strategy=zero2")
        sent = bytes_a_step(job, hosts, steps=5)
    # A host's half goes out in the gather, and its sum of the other half in the reduce.
    once = ROOT_BYTES + BLOCKS_BYTES
    figures = f"{sent / 2**20:.1f} MiB a step, each shard once {once / 2**20:.1f} MiB"
    work = "The same, ZeRO-2 on two hosts of two ranks"
    # The link counts packets' headers and the sequencer's rounds too. Twice would be 2.
    yield Row(work, figures, [sent / once], "those bytes", most=1.05)


def disk(_: argparse.Namespace) -> Iterator[Row]:
    """The disk's time is what offloading adds to a step of one token. Compute is twice that."""
    steps = 7
    with tempfile.TemporaryDirectory() as folder:
        offload = ["--trainer_flag=--offload=nvme", f"--trainer_flag=--offload_dir={folder}"]
        idle = ["--seq_len=1", "--batch_size=1"]
        disk_seconds = small_job(folder, *idle, *offload).step_seconds(steps)
        disk_seconds -= small_job(folder, *idle).step_seconds(steps)
        per_sample = small_job(folder, "--batch_size=4").step_seconds(steps) / 4
        samples = max(1, round(2 * disk_seconds / per_sample))
        jobs = [small_job(folder, f"--batch_size={samples}", *more) for more in (offload, [])]
        rounds = [[job.step_seconds(steps) for job in jobs] for _round in range(ROUNDS)]
    offloaded, in_memory = zip(*rounds, strict=True)
    work = f"The same, {samples} × 128 tokens, NVMe offload that takes {disk_seconds:.2f} s alone"
    figures = (
        f"{statistics.median(offloaded):.2f} s, in memory {statistics.median(in_memory):.2f} s"
    )
    yield Row(work, figures, ratios(offloaded, in_memory), "its time", most=1.2)


def save(_: argparse.Namespace) -> Iterator[Row]:
    figures = pair(run_engine("save"), "save", "copy", "ms")
    yield Row("GPT-2 124M, a save in the background", *figures, "a copy of the state", most=1.5)
