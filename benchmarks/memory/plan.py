"""Compares `lockstep plan`'s estimate with the highest rank's measured peak, on the CPU."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from memory import peaks_of

TOLERANCE = 0.15

LLAMA = {
    "model_type": "llama",
    "vocab_size": 8000,
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
SMALL_GPT2 = {"vocab_size": 4000, "n_embd": 384, "n_layer": 8, "n_head": 6}

CASES = [
    ("gpt2", "--cpu_ranks=2 --memory=8GiB --seq_len=128 --samples_per_step=2"),
    ("gpt2", "--cpu_ranks=2 --memory=2GiB --seq_len=128 --samples_per_step=2"),
    ("gpt2", "--cpu_ranks=2 --memory=1400MiB --seq_len=64 --samples_per_step=2 --offload_dir={}"),
    ("gpt2", "--cpu_ranks=1 --memory=4GiB --seq_len=256 --samples_per_step=1 --goal=lora"),
    ("Llama", "--cpu_ranks=2 --memory=800MiB --seq_len=512 --samples_per_step=2"),
    ("Llama", "--cpu_ranks=4 --per_node=2 --memory=900MiB --seq_len=64 --samples_per_step=8"),
    ("Llama", "--cpu_ranks=2 --memory=4GiB --seq_len=256 --samples_per_step=4 --precision=bf16"),
    ("GPT-2 with dropout", "--cpu_ranks=1 --memory=4GiB --seq_len=512 --samples_per_step=2"),
]


def compare(name: str, flags: str, folder: Path) -> float:
    """Prints a row, and returns the relative error."""
    config = folder / "config.json"
    config.write_text(json.dumps(LLAMA if name == "Llama" else SMALL_GPT2))
    model = name if name == "gpt2" else config
    words = [word.format(folder) for word in flags.split()]
    command = [os.path.abspath(os.environ["LOCKSTEP"]), "plan", f"--model={model}", *words]
    output = subprocess.run(
        command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    (estimate,) = map(int, re.findall(r"total +(\d+) MiB", output))
    (ranks,) = map(int, re.findall(r"--cpu_ranks=(\d+)", flags))
    recipe = folder / "recipe.flags"
    measured = max(peaks_of(ranks, [f"--flagfile={recipe}", "--steps=3"])) / 2**20
    notable = (
        r"^--(?:strategy|batch_size|lora_rank|replicas=[2-9]|recompute=t|offload=nv|precision=b).*"
    )
    chosen = " ".join(re.findall(notable, recipe.read_text(), re.MULTILINE))
    error = estimate / measured - 1
    print(
        f"| {name} | {ranks} | `{chosen}` | {estimate} | {measured:.0f} | {error:+.0%} |",
        flush=True,
    )
    return error


def main() -> None:
    print("| Model | Ranks | Recipe | Estimate (MiB) | Measured (MiB) | Error |")
    print("|---|---|---|---|---|---|")
    errors = []
    for name, flags in CASES:
        with tempfile.TemporaryDirectory() as folder:
            errors.append(compare(name, flags, Path(folder)))
    if max(map(abs, errors)) > TOLERANCE:
        sys.exit(f"an estimate is off by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
