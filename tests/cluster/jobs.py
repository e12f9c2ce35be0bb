"""Starts launchers, so that none outlives its test."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

LOCKSTEP = str(Path(os.environ["LOCKSTEP"]).resolve())
TRAIN = str(Path(os.environ["TRAIN"]).resolve())
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
ENV = {**os.environ, "OMP_NUM_THREADS": "1", "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
DEADLINE_S = 120


def require(*programs):
    for program in programs:
        if not shutil.which(program, path=ENV["PATH"]):
            assert not os.environ.get("LOCKSTEP_TEST_ALL_LAUNCHERS"), f"{program} is missing"
            pytest.skip(f"{program} is not installed")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def started(command, folder, **env):
    with subprocess.Popen(
        command,
        cwd=folder,
        env=ENV | {"HOME": str(folder)} | env,
        text=True,
        errors="replace",
        start_new_session=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process, status=0):
    output, _ = process.communicate(timeout=DEADLINE_S)
    assert process.returncode == status, output
    return output


def run(command, folder, status=0, **env):
    with started(command, folder, **env) as process:
        return finish(process, status)


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def uneven_run(folder, metrics="metrics", output=None):
    """The trainer's command, for two ranks of which the first runs out early."""
    for name, size in [("short", 40), ("long", 200)]:
        (folder / name).write_bytes(bytes((i * i) % 251 for i in range(size)))
    flags = (
        "--data=short,long --deal=files --seq_len=16 --batch_size=2 --sample_tokens=0 --timeout=60s"
    )
    saving = "--save=false" if output is None else f"--output={output}"
    return [TRAIN, *flags.split(), saving, f"--metrics={folder / metrics}"]


def losses(path):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    return [(line["loss"], line["active_ranks"]) for line in lines]


@pytest.fixture(scope="session")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    run([LOCKSTEP, "run", "--nproc=2", "--", *uneven_run(folder)], folder)
    found = losses(folder / "metrics")
    assert [active for _, active in found] == [2, 2, 1, 1, 1, 1, 1]
    return found
