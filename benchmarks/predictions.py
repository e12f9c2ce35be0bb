"""Asks `lockstep plan` about one layout."""

import dataclasses
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence

# The trainer's defaults, so that nothing is searched. Later flags replace them.
SETTLED = [
    "--pipeline_parallel=1",
    "--context_parallel=1",
    "--tensor_parallel=1",
    "--expert_parallel=1",
    "--strategy=zero3",
    "--replicas=1",
    "--pipeline_schedule=1f1b",
    "--recompute=false",
    "--offload=none",
    "--batch_size=1",
    "--memory=10TiB",
]


@dataclasses.dataclass
class Prediction:
    seconds: float
    tokens_per_rank_second: float
    mebibytes: float
    trainer_flags: list[str]


def predict(flags: Sequence[str]) -> Prediction:
    with tempfile.NamedTemporaryFile("r") as recipe:
        command = [os.environ["LOCKSTEP"], "plan", *SETTLED, *flags, f"--output={recipe.name}"]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        trainer_flags = recipe.read().splitlines()[1:]
    patterns = [r"([\d.e+]+) s a step", r"(\d+) tokens/s a rank", r"total +(\d+) MiB"]
    seconds, rate, mebibytes = (float(re.findall(each, output)[0]) for each in patterns)
    return Prediction(seconds, rate, mebibytes, trainer_flags)
