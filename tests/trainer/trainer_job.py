"""Runs the trainer's ranks with no launcher, so that nothing but Lockstep can end a stuck one."""

import dataclasses
import json
import os
import random
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

TRAIN = Path(os.environ["TRAIN"]).absolute()

# On a GPU the precision would otherwise be bf16.
COMMON_FLAGS = ["--sample_tokens=0", "--precision=fp32"]

# Far below the trainer's --timeout, so a rank that is left waiting fails the test.
_DEADLINE_S = 120

SMALL_MODEL = {
    "model_type": "gpt2",
    "vocab_size": 256,
    "n_positions": 16,
    "n_embd": 32,
    "n_layer": 2,
    "n_head": 2,
    "attn_pdrop": 0,
    "embd_pdrop": 0,
    "resid_pdrop": 0,
}

Metrics = list[dict[str, float]]


@dataclasses.dataclass
class Rank:
    status: int
    stdout: str
    stderr: str


def write_text(path: Path, size: int) -> bytes:
    """Writes random words, the same for the same file name."""
    words = random.Random(path.name).choices([b"shard ", b"gather ", b"reduce ", b"join\n"], k=size)
    text = b"".join(words)[:size]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text)
    return text


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def run_ranks(
    folder: Path, flags_by_rank: Sequence[Sequence[str]], env: Mapping[str, str] | None = None
) -> list[Rank]:
    """Runs in `folder`, with SMALL_MODEL unless the flags name another."""
    (folder / "config.json").write_text(json.dumps(SMALL_MODEL))
    shared_env = {
        **os.environ,
        "WORLD_SIZE": str(len(flags_by_rank)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(_free_port()),
        "OMP_NUM_THREADS": "1",
        # `bazel run` sets it, and the trainer goes there.
        "BUILD_WORKING_DIRECTORY": str(folder),
        **(env or {}),
    }
    with ExitStack() as stack:
        started = []
        for rank, flags in enumerate(flags_by_rank):
            out, err = (stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2))
            command = [str(TRAIN), f"--model={folder}/config.json", *COMMON_FLAGS, *flags]
            rank_env = {**shared_env, "RANK": str(rank)}
            process = subprocess.Popen(command, cwd=folder, env=rank_env, stdout=out, stderr=err)
            stack.enter_context(process)
            stack.callback(process.kill)
            started.append((process, out, err))
        ranks = []
        for process, out, err in started:
            status = process.wait(_DEADLINE_S)
            out.seek(0)
            err.seek(0)
            ranks.append(Rank(status, out.read(), err.read()))
        return ranks


def read_metrics(path: Path) -> Metrics:
    return [json.loads(line) for line in path.read_text().splitlines()]


def train(
    folder: Path, ranks: int, *flags: str, env: Mapping[str, str] | None = None
) -> tuple[Metrics, str]:
    """Returns the metrics and rank 0's output, of a run that must succeed."""
    metrics = folder / "metrics.jsonl"
    metrics.unlink(missing_ok=True)
    results = run_ranks(folder, [[f"--metrics={metrics}", *flags]] * ranks, env)
    assert [(rank.status, rank.stderr) for rank in results] == [(0, "")] * ranks
    assert all(rank.stdout == "" for rank in results[1:])
    return read_metrics(metrics), results[0].stdout


def column(metrics: Metrics, name: str) -> list[float]:
    return [line[name] for line in metrics if name in line]
