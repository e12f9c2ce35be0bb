"""Runs the ranks of any engine in the same way, and measures them from outside."""

import copy
import dataclasses
import json
import os
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

# The first steps allocate optimizer state and learn what to prefetch.
WARMUP_STEPS = 2


class JobError(Exception):
    """A job cannot be measured. If a rank failed, the message has every rank's output."""


@dataclasses.dataclass
class Hosts:
    """A network namespace for each."""

    namespaces: Sequence[str]
    master_address: str
    interface: str


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def proportional_bytes(pid: int) -> int:
    """A process's resident memory, with each page divided among the processes that map it."""
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))


def gpu_bytes() -> int:
    """The memory in use on this host's GPUs. In a container, nvidia-smi cannot say by whom."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    try:
        mebibytes = subprocess.run(query, capture_output=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise JobError(f"--device=cuda needs a GPU and nvidia-smi: {error}") from error
    return sum(map(int, mebibytes.split())) << 20


class Job:
    """A command that takes the trainer's --steps and --metrics, on several ranks of this host."""

    def __init__(self, command: Sequence[str], ranks: int, threads: int, device: str) -> None:
        self._command = command
        self._ranks = ranks
        self._namespaces: Sequence[str] = ()
        self._on_gpu = device == "cuda"
        self._env = {
            **os.environ,
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
            "MASTER_ADDR": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": str(threads),
            "MKL_NUM_THREADS": str(threads),
            "THP_MEM_ALLOC_ENABLE": "1",
        }
        if not self._on_gpu:
            # The trainer would pick a GPU by itself.
            self._env["CUDA_VISIBLE_DEVICES"] = ""

    def on(self, hosts: Hosts) -> "Job":
        """The same job, with an equal run of its ranks on each host."""
        job = copy.copy(self)
        job._namespaces = hosts.namespaces
        job._env = self._env | {
            "LOCAL_WORLD_SIZE": str(self._ranks // len(hosts.namespaces)),
            "MASTER_ADDR": hosts.master_address,
            "GLOO_SOCKET_IFNAME": hosts.interface,
        }
        return job

    def step_seconds(self, steps: int) -> float:
        """The median of `steps` steps after warm-up."""
        return statistics.median(line["step_s"] for line in self.metrics(steps))

    def metrics(self, steps: int) -> list[dict[str, float]]:
        """Of `steps` steps after warm-up."""
        lines = self.all_metrics(WARMUP_STEPS + steps)
        return [line for line in lines if "step_s" in line][WARMUP_STEPS:]

    def all_metrics(self, steps: int) -> list[dict[str, float]]:
        """Those of evaluations too."""
        return self._run(steps, watch=lambda _: time.sleep(0.2))

    def peak_bytes(self) -> int:
        """Of all ranks together, start-up included. A run of its own, since looking slows them.

        On GPUs it is their memory, with each rank's context and whatever its allocator has cached.
        """
        totals = [0]
        before = gpu_bytes() if self._on_gpu else 0

        def sample(pids: list[int]) -> None:
            used = gpu_bytes() if self._on_gpu else sum(map(proportional_bytes, pids))
            totals.append(used - before)
            time.sleep(0.005)

        # A GPU's steps are so short that a sample could miss a few.
        self._run(WARMUP_STEPS + (20 if self._on_gpu else 2), watch=sample)
        return max(totals)

    def _run(self, steps: int, watch: Callable[[list[int]], None]) -> list[dict[str, float]]:
        """Calls `watch` with the ranks' process ids until they end, and returns their metrics."""
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            metrics, log = folder / "metrics", folder / "log"
            output = stack.enter_context(log.open("a"))
            command = [*self._command, f"--steps={steps}", f"--metrics={metrics}"]
            job_env = {**self._env, "MASTER_PORT": str(_free_port())}
            processes = []
            for rank in range(self._ranks):
                index, local_rank = divmod(rank, int(self._env["LOCAL_WORLD_SIZE"]))
                host = ["ip", "netns", "exec", self._namespaces[index]] if self._namespaces else []
                env = {**job_env, "RANK": str(rank), "LOCAL_RANK": str(local_rank)}
                process = subprocess.Popen([*host, *command], env=env, stdout=output, stderr=output)
                processes.append(stack.enter_context(process))
                stack.callback(process.kill)

            while (statuses := {process.poll() for process in processes}) != {0}:
                if statuses - {None, 0}:
                    raise JobError(f"{' '.join(command)} failed:\n{log.read_text()}")
                watch([process.pid for process in processes])
            return list(map(json.loads, metrics.read_text().splitlines()))
