"""Runs GoogleTest cases side by side, each in a process of its own, up to a deadline."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

Verdict = Literal["passed", "failed", "skipped", "out of time"]


@dataclasses.dataclass(frozen=True)
class Case:
    program: Path
    name: str


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    verdict: Verdict
    output: str


def run_command(
    name: str, command: Sequence[str], env: Mapping[str, str], deadline: float
) -> Result:
    """The deadline is on time.monotonic(). No process that the command started is left."""
    if time.monotonic() >= deadline:
        return Result(name, "out of time", "")
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)
        verdict: Verdict
        try:
            verdict = "passed" if process.wait(deadline - time.monotonic()) == 0 else "failed"
        except subprocess.TimeoutExpired:
            verdict = "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        log.seek(0)
        return Result(name, verdict, log.read().decode(errors="replace"))


def parse_cases(program: Path, listing: str) -> list[Case]:
    """Reads what --gtest_list_tests prints."""
    cases = []
    suite = ""
    for line in listing.splitlines():
        name = line.partition("#")[0].strip()
        if not line.startswith("  "):
            suite = name
        elif suite.endswith(".") and "DISABLED_" not in suite + name:
            cases.append(Case(program, suite + name))
    return cases


def run_case(case: Case, env: Mapping[str, str], deadline: float) -> Result:
    command = [str(case.program), f"--gtest_filter={case.name}"]
    result = run_command(f"{case.program.name} {case.name}", command, env, deadline)
    if result.verdict != "passed" or "[  PASSED  ] 1 test." in result.output:
        return result
    return dataclasses.replace(
        result, verdict="skipped" if "[  SKIPPED ]" in result.output else "failed"
    )


def run_programs(
    programs: Sequence[Path], env: Mapping[str, str], deadline: float, workers: int
) -> list[Result]:
    """Cases start in the programs' order. A program that cannot list its cases is one result."""

    def list_cases(program: Path) -> Result:
        return run_command(program.name, [str(program), "--gtest_list_tests"], env, deadline)

    results = []
    cases = []
    with ThreadPoolExecutor(workers) as pool:
        for program, listing in zip(programs, pool.map(list_cases, programs), strict=True):
            if listing.verdict == "passed":
                cases += parse_cases(program, listing.output)
            else:
                results.append(listing)
        return results + list(pool.map(lambda case: run_case(case, env, deadline), cases))
