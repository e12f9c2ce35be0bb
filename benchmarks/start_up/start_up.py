"""Times the trainer from its launch to its first step, beside reading and checking its model."""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import transformers

ROUNDS = 5
MODELS = {
    "Next to nothing": {"n_layer": 1, "n_embd": 8, "n_head": 1},
    "GPT-2 124M": {},
    "GPT-2 774M": {"n_layer": 36, "n_embd": 1280, "n_head": 20},
}


def program(name: str) -> str:
    return os.path.abspath(os.environ[name])


def weights_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors"))


def drop_from_cache(folder: Path) -> None:
    for path in weights_in(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_and_check(folder: Path) -> float:
    command = [program("READ_AND_CHECK"), *map(str, weights_in(folder))]
    return float(subprocess.run(command, capture_output=True, check=True, timeout=600).stdout)


def time_to_first_step(folder: Path) -> float:
    """The trainer describes its run once all is loaded, and would then start to train."""
    train = [program("TRAIN"), f"--model={folder}", "--data=mock", "--steps=0", "--seq_len=128"]
    start = time.monotonic()
    with subprocess.Popen(
        [program("LOCKSTEP"), "run", "--nproc=2", "--", *train],
        cwd=folder,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
    ) as job:
        assert job.stdout is not None
        (ready,) = [time.monotonic() for line in job.stdout if "parameters in" in line]
    return ready - start


def row(name: str, folder: Path, is_cached: bool) -> str:
    def timed(measure: Callable[[Path], float]) -> float:
        if not is_cached:
            drop_from_cache(folder)
        return measure(folder)

    rounds = [(timed(time_to_first_step), timed(read_and_check)) for _ in range(ROUNDS)]
    ours, reading = (statistics.median(column) for column in zip(*rounds, strict=True))
    ratios = sorted(first / second for first, second in rounds)
    ratio = f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    source = "The page cache" if is_cached else "The disk"
    return f"| {name} | {source} | {ours:.2f} | {reading:.2f} | {ratio} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure; it needs 3 GiB")
    options = parser.parse_args()
    print("| Model | From | To the first step (s) | Reading and checking (s) | Ratio |")
    print("|---|---|---|---|---|")
    for name, settings in MODELS.items():
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model("gpt2", **settings)
            )
            model.save_pretrained(folder)
            del model
            for is_cached in (False, True):
                print(row(name, Path(folder), is_cached), flush=True)


if __name__ == "__main__":
    main()
