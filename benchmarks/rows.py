"""The rows of docs/performance.md, and what several groups of them need."""

import dataclasses
import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Sequence

ROUNDS = 3


@dataclasses.dataclass
class Row:
    work: str
    figures: str
    ratios: Sequence[float]
    meaning: str
    least: float | None = None
    most: float | None = None
    # For a target that is no ratio.
    verdict: str = ""

    def __str__(self) -> str:
        if not self.ratios:
            return f"| {self.work} | {self.figures} | {self.meaning} | {self.verdict} |"
        ratio = statistics.median(self.ratios)
        spread = f" ({min(self.ratios):.2f} to {max(self.ratios):.2f})" * (len(self.ratios) > 1)
        target = ""
        if self.least is not None:
            target = f"at least {self.least:g}: {'met' if ratio >= self.least else '**missed**'}"
        if self.most is not None:
            target = f"at most {self.most:g}: {'met' if ratio <= self.most else '**missed**'}"
        return f"| {self.work} | {self.figures} | {ratio:.2f}×{spread} {self.meaning} | {target} |"


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def pair(
    figures: dict[str, list[float]], above: str, below: str, unit: str
) -> tuple[str, list[float]]:
    scale = {"ms": 1e3, "µs": 1e6, "KiB": 2**-10}[unit]
    first, second = (statistics.median(figures[name]) * scale for name in (above, below))
    style = ",.1f" if first < 1000 else ",.0f"
    return f"{first:{style}} {unit}, against {second:{style}}", ratios(
        figures[above], figures[below]
    )


def run_engine(benchmark: str, ranks: int = 2) -> dict[str, list[float]]:
    """Each figure, from each round."""
    lockstep, engine = (os.path.abspath(os.environ[name]) for name in ["LOCKSTEP", "ENGINE"])
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            output = subprocess.run(
                [lockstep, "run", f"--nproc={ranks}", "--", engine, benchmark],
                env={**os.environ, "OMP_NUM_THREADS": "1", "THP_MEM_ALLOC_ENABLE": "1"},
                cwd=folder,
                stdout=subprocess.PIPE,
                text=True,
                check=True,
                timeout=600,
            ).stdout
        rounds.append(json.loads(output[output.index("{") : output.index("}") + 1]))
    return {name: [figures[name] for figures in rounds] for name in rounds[0]}
