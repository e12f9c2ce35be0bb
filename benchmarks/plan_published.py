"""Compares `lockstep plan`'s predictions with runs that torchtitan and Megatron Bridge published.

The figures are theirs; docs/plan.md names the sources.
"""

import dataclasses
import statistics

from predictions import predict

# The H100s of torchtitan's paper have HBM2e and a lower power limit, like an H100 NVL.
MACHINES = {
    "A100": "--gpu=a100",
    "H100": "--gpu=h100",
    "H100 (HBM2e)": "--gpu=h100 --gflops=835000 --memory_bandwidth=2235GiB",
    "B200": "--gpu=b200",
}
# Selective recomputation, which the trainer lacks, counts as halfway between all and none.
RECOMPUTATION = {"none": ["false"], "selective": ["false", "true"], "full": ["true"]}


@dataclasses.dataclass
class Run:
    source: str
    model: str
    machine: str
    gpus: int
    samples: int
    seq_len: int
    precision: str
    recomputation: str
    layout: str
    tokens_per_gpu_second: float

    def is_fitted(self) -> bool:
        return not self.machine.startswith("H100")

    def predicted(self) -> float:
        flags = (
            f"--model={self.model} {MACHINES[self.machine]} --gpus={self.gpus} {self.layout} "
            f"--samples_per_step={self.samples} --seq_len={self.seq_len} "
            f"--precision={self.precision}"
        ).split()
        return statistics.harmonic_mean(
            predict([*flags, f"--recompute={each}"]).tokens_per_rank_second
            for each in RECOMPUTATION[self.recomputation]
        )


def pipeline(tensor: int, stages: int, context: int = 1) -> str:
    return (
        f"--tensor_parallel={tensor} --pipeline_parallel={stages} --context_parallel={context} "
        "--strategy=zero1 --pipeline_schedule=interleaved"
    )


TITAN, BRIDGE, HBM2E, TWO = "torchtitan", "Megatron Bridge", "H100 (HBM2e)", "--batch_size=2"
RUNS = [
    Run(TITAN, "llama3-8b", "A100", 64, 64, 8192, "bf16", "selective", "", 2973),
    Run(TITAN, "llama3-70b", "A100", 64, 64, 8192, "bf16", "full", "", 331),
    Run(TITAN, "llama2-13b", "A100", 64, 128, 4096, "bf16", "none", TWO, 2162),
    Run(TITAN, "llama2-70b", "A100", 64, 128, 4096, "bf16", "full", TWO, 353),
    Run(BRIDGE, "llama3-8b", "B200", 8, 128, 8192, "fp8", "none", f"{TWO} --strategy=zero1", 30624),
    Run(BRIDGE, "llama3-405b", "B200", 128, 64, 8192, "fp8", "none", pipeline(4, 8, 2), 661),
    Run(TITAN, "llama3-8b", HBM2E, 8, 16, 8192, "bf16", "selective", TWO, 6667),
    Run(TITAN, "llama3-8b", HBM2E, 8, 16, 8192, "fp8", "selective", TWO, 8532),
    Run(TITAN, "llama3-8b", HBM2E, 128, 256, 8192, "bf16", "selective", TWO, 6514),
    Run(TITAN, "llama3-8b", HBM2E, 128, 256, 8192, "fp8", "selective", TWO, 8380),
    Run(TITAN, "llama3-8b", HBM2E, 8, 8, 32768, "fp8", "full", "", 3890),
    Run(TITAN, "llama3-8b", HBM2E, 8, 4, 65536, "fp8", "full", "--context_parallel=2", 2540),
    Run(
        TITAN,
        "llama3-70b",
        HBM2E,
        256,
        512,
        8192,
        "fp8",
        "full",
        "--tensor_parallel=8 --batch_size=16",
        829,
    ),
    Run(BRIDGE, "llama3-8b", "H100", 8, 128, 8192, "fp8", "none", "", 14451),
    Run(BRIDGE, "llama3-70b", "H100", 64, 128, 8192, "fp8", "none", pipeline(4, 8), 1602),
    Run(BRIDGE, "llama3-405b", "H100", 1024, 512, 8192, "fp8", "none", pipeline(8, 8, 2), 292),
    Run(
        BRIDGE,
        "qwen3-30b-a3b",
        "H100",
        16,
        512,
        4096,
        "fp8",
        "none",
        f"{pipeline(1, 2)} {TWO} --expert_parallel=8",
        5275,
    ),
]


def main() -> None:
    print("| Source | Model | GPUs | Work | Published | Predicted | Error |")
    print("|---|---|---|---|---|---|---|")
    for run in RUNS:
        predicted = run.predicted()
        print(
            f"| {run.source} | {run.model} | {run.gpus:,} × {run.machine} "
            f"| {run.samples} × {run.seq_len:,}, {run.precision} "
            f"| {run.tokens_per_gpu_second:,} | {predicted:,.0f} "
            f"| {predicted / run.tokens_per_gpu_second - 1:+.0%}{', fitted' * run.is_fitted()} |"
        )


if __name__ == "__main__":
    main()
