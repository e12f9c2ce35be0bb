"""Fine-tunes SmolLM2 on two CPU ranks, beside transformers and PEFT under FSDP2."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download
from measure import Job
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHORTEST, LONGEST = 30, 500


def write_conversations(path: Path, model: str) -> None:
    """Their lengths are uniform, and answers are twice as long as questions."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    words = tokenizer.encode(" ".join(Path("LICENSE").read_text().split()))
    dice = random.Random(0)
    lines: list[str] = []
    while len(lines) < 2000:
        third = dice.randint(0, LONGEST) // 3
        start = dice.randrange(len(words) - LONGEST)
        question, answer = words[start:][:third], words[start + third :][: 2 * third]
        turns = [
            {"role": "system", "content": "Go on."},
            {"role": "user", "content": tokenizer.decode(question)},
            {"role": "assistant", "content": tokenizer.decode(answer)},
        ]
        if SHORTEST <= len(tokenizer.apply_chat_template(turns)["input_ids"]) <= LONGEST:
            lines.append(json.dumps({"messages": turns}))
    path.write_text("\n".join(lines))


def measure(command: list[str], steps: int) -> tuple[float, float]:
    """Target tokens a second, and the highest peak of a rank in MiB."""
    metrics = Job(command, ranks=2, threads=1, device="cpu").metrics(steps)
    speed = sum(line["tokens"] for line in metrics) / sum(line["step_s"] for line in metrics)
    return speed, metrics[-1]["peak_memory_bytes"] / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder, in place of the download")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch_size", type=int, default=2, help="the peer's conversations a rank")
    flags = parser.parse_args()
    model = flags.model or snapshot_download(MODEL, ignore_patterns=["*/*"])
    with tempfile.TemporaryDirectory() as folder:
        chats, tokens = Path(folder, "chats.jsonl"), Path(folder, "chats.bin")
        write_conversations(chats, model)
        tokenise = [sys.executable, "-B", os.environ["TOKENISE"], f"--model={model}"]
        subprocess.run([*tokenise, f"--output={tokens}", chats], check=True, capture_output=True)
        # A row holds as many conversations as the peer's batch, on average.
        row = max(flags.batch_size * (SHORTEST + LONGEST) // 2, LONGEST)
        ours = [os.environ["TRAIN"], "--save=false", "--pack", "--batch_size=1", f"--seq_len={row}"]
        peer = [
            sys.executable,
            "-B",
            "benchmarks/peft_train.py",
            f"--batch_size={flags.batch_size}",
        ]
        print("| Work | Lockstep | The peer | Ratio |\n|---|---|---|---|")
        for work, rank in [("LoRA of rank 16", 16), ("Full", 0)]:
            shared = [f"--model={model}", f"--data={tokens}", f"--lora_rank={rank}", "--lr=1e-5"]
            results = [measure([*side, *shared], flags.steps) for side in [ours, peer]]
            for unit, own, theirs in zip(["targets/s", "MiB"], *results, strict=True):
                figures = f"{own:,.1f} | {theirs:,.1f} | {own / theirs:.2f}×"
                print(f"| {work}, {unit} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
