"""Times tensor I/O and an NVMe step beside fio, and the fused AdamW beside its peers.

All have one thread, and in each round take their turn. A ratio is the median of the rounds' ratios.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

Round = dict[str, float]
ENV = {**os.environ, "OMP_NUM_THREADS": "1", "THP_MEM_ALLOC_ENABLE": "1"}


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(
        words, env=ENV, check=True, stdout=subprocess.PIPE, text=True, timeout=1800
    ).stdout


def seconds(*command: object) -> float:
    """The only line that is a number. DeepSpeed prints others."""
    (line,) = (
        line for line in output_of(*command).splitlines() if line[:1].isdigit() and " " not in line
    )
    return float(line)


def fio_seconds(direction: str, file: Path, size: int) -> float:
    """With the block size and queue depth that are AioOptions' defaults."""
    settings = (
        "--name=peer --ioengine=io_uring --direct=1 --bs=1M --iodepth=32 --output-format=json"
    )
    name = str(file).replace(":", "\\:")
    report = output_of(
        "fio", *settings.split(), f"--rw={direction}", f"--size={size}", f"--filename={name}"
    )
    return size / json.loads(report)["jobs"][0][direction]["bw_bytes"]


def disk_round(program: Path, folder: Path, elements: int) -> Round:
    times = {}
    for direction in ("write", "read"):
        times[direction] = seconds(program, direction, elements, folder)
        times[f"fio {direction}"] = fio_seconds(direction, folder / "data", 4 * elements)
    # A quarter as many parameters: each has four values to read, and three to write.
    times["step"] = seconds(program, "step", elements // 4, folder)
    times["fio step"] = times["fio read"] + 0.75 * times["fio write"]
    return times


def adamw_round(program: Path, elements: int, deepspeed: Path | None) -> Round:
    script = Path(__file__).with_name("peer_adamw.py")
    times = {name: seconds(program, name, elements) for name in ("adamw", "libtorch")}
    times["pytorch"] = seconds(sys.executable, script, "pytorch", elements)
    if deepspeed:
        times["deepspeed"] = seconds(deepspeed, script, "deepspeed", elements)
    return times


def print_row(
    label: str, rounds: list[Round], ours: str, theirs: str, show: Callable[[float], str]
) -> None:
    mine, peer = (show(statistics.median(each[name] for each in rounds)) for name in (ours, theirs))
    ratios = sorted(each[theirs] / each[ours] for each in rounds)
    speed = f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"| {label} | {mine} | {peer} | {speed} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="on the disk to measure")
    parser.add_argument("--mib", type=int, default=2048, help="to read and write; a multiple of 64")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--deepspeed", type=Path, help="a Python that has DeepSpeed")
    options = parser.parse_args()
    if options.mib < 64 or options.mib % 64 != 0 or options.rounds < 1:
        parser.error("--mib must be a multiple of 64, and --rounds at least 1")
    if not shutil.which("fio"):
        sys.exit("this benchmark needs fio on PATH")
    program = Path(os.environ["MEASURE_ONE"]).absolute()
    size = options.mib << 20
    parameters = size // 16

    print("| Work | Lockstep | Peer | Lockstep's speed |\n|---|---|---|---|", flush=True)
    parent = Path(os.environ.get("BUILD_WORKING_DIRECTORY", "."), options.folder)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        rounds = [disk_round(program, Path(folder), size // 4) for _ in range(options.rounds)]
    for name in ("read", "write"):
        print_row(
            f"{name.title()}, beside fio",
            rounds,
            name,
            f"fio {name}",
            lambda time: f"{size / time / 1e9:.2f} GB/s",
        )
    print_row(
        "NVMe step, beside its bytes at fio's speed", rounds, "step", "fio step", "{:.2f} s".format
    )

    rounds = [adamw_round(program, parameters, options.deepspeed) for _ in range(options.rounds)]
    peers = {
        "libtorch": "libtorch's",
        "pytorch": "PyTorch's fused one",
        "deepspeed": "DeepSpeed's CPUAdam",
    }
    for name, peer in peers.items():
        if name in rounds[0]:
            label = f"AdamW per parameter, beside {peer}"
            print_row(
                label, rounds, "adamw", name, lambda time: f"{time / parameters * 1e9:.2f} ns"
            )


if __name__ == "__main__":
    main()
