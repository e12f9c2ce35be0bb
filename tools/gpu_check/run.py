"""Checks Lockstep on this host's GPUs, within 10 minutes. It needs only PyTorch's wheel.

It exits with 0 only if every part has run something, and nothing failed or ran out of time.
"""

import argparse
import collections
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from cases import Result, run_command, run_programs

BUNDLE = Path(__file__).resolve().parent
# Each part's share of the time. What one leaves over goes to those after it.
SHARES = {"kernels": 1, "gloo": 4, "nccl": 5, "gpt2": 6, "llama": 8}
# These go first, in case time runs out.
FOREMOST = ["gpu_test", "parity_test", "uneven_test"]
GPU_WORK = {
    "gpt2": ["--batch_size=32", "--seq_len=1024", "--steps=20"],
    "llama": ["--llama=1b", "--batch_size=4", "--seq_len=2048", "--steps=10"],
}
CPU_WORK = {"gpt2": ["--layers=2", "--width=128", "--vocab=512"], "llama": ["--llama=tiny"]}
SHOWN_FAILURES = 3


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="run on the CPU, to check the bundle")
    parser.add_argument("--parts", nargs="+", choices=list(SHARES), help="default: all")
    parser.add_argument("--tests", default="*", help="a pattern for programs, as in '*parity*'")
    parser.add_argument("--seconds", type=float, default=570, help="for all parts together")
    parser.add_argument("--workers", type=int, help="cases at once; default: half of the cores")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="of the benchmarks")
    parser.add_argument("--rounds", type=int, default=1, help="of the benchmarks")
    parser.add_argument("--logs", type=Path, default=Path("gpu_check_logs"), help="a folder")
    return parser.parse_args()


def wheel_environment() -> dict[str, str]:
    """The environment in which the bundle's programs find the wheel's libraries."""
    wanted = (BUNDLE / "torch_version").read_text().strip()
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit(f"{sys.executable} has no PyTorch: set PYTHON to one that has {wanted}")
    found = importlib.metadata.version("torch")
    torch = Path(spec.origin).parent
    runtime = torch.parent / "nvidia/cu13/lib"
    if found.partition("+")[0] != wanted or not (runtime / "libcudart.so.13").exists():
        sys.exit(f"this bundle needs PyTorch {wanted} for CUDA 13, but {torch} is {found}")
    folders = [str(torch / "lib"), str(runtime), os.environ.get("LD_LIBRARY_PATH", "")]
    return {**os.environ, "LD_LIBRARY_PATH": ":".join(filter(None, folders))}


def find_gpus() -> list[str]:
    """Asks in another process, so that this one holds no GPU memory during the benchmark."""
    program = "from torch import cuda\nfor i in range(cuda.device_count()):\n"
    program += "    print(cuda.get_device_name(i))"
    answer = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, timeout=90)
    return answer.stdout.decode().splitlines()


def programs_in(folder: str, pattern: str) -> list[Path]:
    paths = sorted((BUNDLE / folder).glob(pattern))
    return sorted(paths, key=lambda path: path.suffix[1:] not in FOREMOST)


def run_benchmark(
    part: str, flags: argparse.Namespace, gpus: int, env: Mapping[str, str], deadline: float
) -> list[Result]:
    trainer = str(BUNDLE / "trainer/transformer.train")
    work = CPU_WORK[part] if flags.cpu else ["--device=cuda", f"--ranks={gpus}", *GPU_WORK[part]]
    precision = flags.precision or ("fp32" if flags.cpu else "bf16")
    command = [sys.executable, "-B", str(BUNDLE / "benchmarks/compare.py"), *work, "--fused"]
    command += [f"--precision={precision}", f"--rounds={flags.rounds}", "--peers", "fsdp2"]
    skipped = []
    if shutil.which("gcc"):
        command.append("compiled")
    else:
        print("compiled FSDP2 is left out, as torch.compile needs gcc")
        skipped.append(Result("compiled FSDP2", "skipped", ""))
    result = run_command("compare.py", command, {**env, "TRAIN": trainer}, deadline)
    if result.verdict == "passed":
        print(result.output)
    return [result, *skipped]


def run_part(
    part: str, flags: argparse.Namespace, gpus: int, env: Mapping[str, str], deadline: float
) -> list[Result]:
    if part in GPU_WORK:
        return run_benchmark(part, flags, gpus, env, deadline)
    env = {
        **env,
        "OMP_NUM_THREADS": "1",
        "LOCKSTEP_TEST_DEVICE": "cpu" if flags.cpu else "cuda",
        "LOCKSTEP_TEST_TRANSPORT": "nccl" if part == "nccl" else "gloo",
    }
    programs = programs_in("kernels" if part == "kernels" else "ranks", flags.tests)
    # Each rank has a CUDA context, so there is a limit however many cores there are.
    workers = flags.workers or max(1, min(8, len(os.sched_getaffinity(0)) // 2))
    return run_programs(programs, env, deadline, workers)


def report(part: str, results: Sequence[Result], logs: Path) -> str:
    """Writes the part's log, shows its first failures, and returns its counts."""
    sections = [f"==== {result.name}: {result.verdict}\n{result.output}" for result in results]
    (logs / f"{part}.log").write_text("\n".join(sections))
    bad = [result for result in results if result.output and not is_good(result)]
    for index, result in enumerate(bad):
        print(f"{result.verdict}: {result.name}")
        if index < SHOWN_FAILURES:
            print(result.output[-1000:])
    counts = collections.Counter(result.verdict for result in results)
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.items()) or "no tests"


def is_good(result: Result) -> bool:
    return result.verdict in ("passed", "skipped")


def main() -> int:
    flags = parse_flags()
    end = time.monotonic() + flags.seconds
    env = wheel_environment()
    gpus = [] if flags.cpu else find_gpus()
    if flags.cpu:
        env["CUDA_VISIBLE_DEVICES"] = ""
    elif not gpus:
        sys.exit("PyTorch finds no GPU. With --cpu, this runs the part that needs none")
    parts = flags.parts or [part for part in SHARES if not (flags.cpu and part == "nccl")]
    if flags.cpu and "nccl" in parts:
        sys.exit("the nccl part needs a GPU")
    flags.logs.mkdir(parents=True, exist_ok=True)

    summary = [f"On {', '.join(gpus) or 'the CPU alone'}; logs are in {flags.logs}"]
    succeeded = True
    for index, part in enumerate(parts):
        start = time.monotonic()
        seconds = (end - start) * SHARES[part] / sum(SHARES[later] for later in parts[index:])
        print(f"{part}: for at most {seconds:.0f} s")
        results = run_part(part, flags, len(gpus), env, start + seconds)
        counts = report(part, results, flags.logs)
        summary.append(f"{part}: {counts} ({time.monotonic() - start:.0f} s)")
        succeeded &= all(map(is_good, results)) and any(r.verdict == "passed" for r in results)
    print("", *summary, "OK" if succeeded else "FAILED", sep="\n")
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
