"""Compares `lockstep plan`'s predictions with the trainer, on two CPU hosts with a limited link.

The hosts are network namespaces, which need root. The planner is told the link's rate, and a rank's
speed and memory bandwidth, which two runs on one host give. Others' work on a shared machine
only ever slows a step, so all runs take turns for some rounds, and each one's quickest step counts.
"""

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import slow_link
from measure import Hosts, Job
from predictions import predict

LLAMA = {
    "model_type": "llama",
    "vocab_size": 4096,
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_hidden_layers": 4, "num_local_experts": 4}
WORK = ["--seq_len=256", "--samples_per_step=8"]
LINK_MIB = 200
ROUNDS = 3
# On one host: a step that is mostly arithmetic, and one that is mostly memory traffic.
CALIBRATIONS = ["--seq_len=256", "--seq_len=16"]
LAYOUTS = [
    (2, "--batch_size=4"),
    (2, "--batch_size=1"),
    (2, "--batch_size=4 --recompute=true"),
    (2, "--batch_size=2 --strategy=zero2"),
    (2, "--batch_size=1 --strategy=zero1"),
    (2, "--batch_size=4 --strategy=ddp"),
    (2, "--batch_size=4 --goal=lora"),
    (2, "--batch_size=4 --tensor_parallel=2"),
    (2, "--batch_size=4 --context_parallel=2"),
    (2, "--pipeline_parallel=2"),
    (2, "--pipeline_parallel=2 --pipeline_schedule=zero_bubble"),
    (2, "--batch_size=4 --expert_parallel=2"),
    (4, "--batch_size=2"),
    (4, "--batch_size=2 --replicas=2"),
    (4, "--batch_size=2 --tensor_parallel=2"),
    (4, "--pipeline_parallel=2 --tensor_parallel=2"),
]


def measure(ranks: int, flags: Sequence[str], hosts: Hosts | None) -> tuple[float, float]:
    """The quickest step's seconds, and the highest rank's peak in MiB."""
    command = [
        os.environ["TRAIN"],
        "--data=mock",
        "--sample_tokens=0",
        *predict(flags).trainer_flags,
    ]
    job = Job(command, ranks, threads=1, device="cpu")
    lines = (job.on(hosts) if hosts else job).metrics(2)
    return min(line["step_s"] for line in lines), lines[-1]["peak_memory_bytes"] / 2**20


def rate_flags(gflops: float, gib: float) -> list[str]:
    return [f"--gflops={gflops:.0f}", f"--memory_bandwidth={gib:.3f}GiB"]


def calibrate(flags: Sequence[Sequence[str]], seconds: Sequence[float]) -> tuple[float, float]:
    """The GFLOP/s and GiB/s that explain two steps. Time is linear in their inverses."""
    a, c = (predict([*each, *rate_flags(1, 1e6)]).seconds for each in flags)
    b, d = (predict([*each, *rate_flags(1e9, 0.01)]).seconds / 100 for each in flags)
    first, second = seconds
    return (a * d - b * c) / (first * d - second * b), (a * d - b * c) / (a * second - c * first)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, slow_link.linked_hosts() as hosts:
        llama, mixtral = Path(folder, "llama.json"), Path(folder, "mixtral.json")
        llama.write_text(json.dumps(LLAMA))
        mixtral.write_text(json.dumps(MIXTRAL))
        one_host = [f"--model={llama}", "--cpu_ranks=2", "--samples_per_step=4", "--batch_size=2"]
        calibrations = [[*one_host, work] for work in CALIBRATIONS]
        runs: list[tuple[int, list[str], Hosts | None]] = [(2, each, None) for each in calibrations]
        for ranks, layout in LAYOUTS:
            flags = [f"--model={mixtral if 'expert' in layout else llama}", *WORK]
            flags += [f"--cpu_ranks={ranks}", f"--per_node={ranks // 2}"]
            runs.append((ranks, [*flags, f"--network={LINK_MIB}MiB", *layout.split()], hosts))
        with slow_link.limited(hosts, LINK_MIB << 20):
            rounds = [[measure(*run) for run in runs] for _round in range(ROUNDS)]
        best = [min(results) for results in zip(*rounds, strict=True)]

        gflops, gib = calibrate(calibrations, [seconds for seconds, _ in best[:2]])
        print(f"A core has {gflops:.0f} GFLOP/s and {gib:.1f} GiB/s.\n")
        print("| Ranks | Layout | Predicted (s) | Error | Predicted (MiB) | Error |")
        print("|---|---|---|---|---|---|")
        for (ranks, layout), (_, flags, _), (seconds, mebibytes) in zip(
            LAYOUTS, runs[2:], best[2:], strict=True
        ):
            share = min(1, len(os.sched_getaffinity(0)) / ranks)
            plan = predict([*flags, *rate_flags(gflops * share, gib * share)])
            print(
                f"| {ranks} | `{layout}` | {plan.seconds:.2f} | {plan.seconds / seconds - 1:+.0%} "
                f"| {plan.mebibytes:.0f} | {plan.mebibytes / mebibytes - 1:+.0%} |"
            )


if __name__ == "__main__":
    main()
