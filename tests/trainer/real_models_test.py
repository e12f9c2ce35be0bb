"""Published models, which this downloads. It is not among the default tests."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from peft import PeftModel
from trainer_job import column, train
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
SEQ_LEN = 64
LR = 5e-5


def samples(tokens):
    return [torch.tensor(tokens[i : i + SEQ_LEN + 1]) for i in range(0, len(tokens) - 1, SEQ_LEN)]


def mean_loss(model, rows):
    logits = torch.cat([model(row[None, :-1]).logits[0] for row in rows])
    return torch.nn.functional.cross_entropy(logits, torch.cat([row[1:] for row in rows]))


@pytest.mark.parametrize("name", ["openai-community/gpt2", SMOLLM2])
def test_fine_tuning_on_uneven_ranks_and_the_way_back(tmp_path, name):
    folder = snapshot_download(name, allow_patterns=FILES, ignore_patterns=["*/*"])
    text = " ".join(Path("LICENSE").read_text().split())
    tokens = AutoTokenizer.from_pretrained(folder).encode(text[:3000])
    parts = {"short.bin": tokens[:100], "long.bin": tokens[100:380]}
    for file, part in parts.items():
        torch.tensor(part, dtype=torch.uint16).numpy().tofile(tmp_path / file)
    flags = (
        "--data=short.bin,long.bin --deal=files --shuffle=false --val_data=short.bin "
        f"--batch_size=1 --seq_len={SEQ_LEN} --lr={LR} --clip=1 --dropout=0 --output=out"
    )
    metrics, output = train(tmp_path, 2, f"--model={folder}", *flags.split())
    assert column(metrics, "active_ranks") == [2, 2, 1, 1, 1]

    # In fp32, transformers' own rounding moves GPT-2's fifth loss by 3e-4.
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0)
    short, long = map(samples, parts.values())
    with torch.no_grad():
        before = mean_loss(model, short).item()
    losses = []
    for step in range(len(long)):
        optimizer.zero_grad()
        loss = mean_loss(model, [*short[step : step + 1], long[step]])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        losses.append(mean_loss(model, short).item())
        reopened = mean_loss(AutoModelForCausalLM.from_pretrained(tmp_path / "out/final"), short)

    ours = column(metrics, "loss") + column(metrics, "val_loss")
    apart = max(abs(a - b) for a, b in zip(ours, losses, strict=True))
    device = output.splitlines()[0].split()[-1]
    print(f"{name} on {device}: from {before:.4f} to {ours[-1]:.4f}, at most {apart:.1e} apart")
    assert apart < 1e-4
    assert ours[-1] < before - 0.1
    assert ours[-1] == pytest.approx(reopened.item(), abs=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path / "out/final").encode(text[:3000]) == tokens


def test_lora_changes_what_smollm2_answers(tmp_path):
    base = snapshot_download(SMOLLM2, allow_patterns=FILES, ignore_patterns=["*/*"])
    questions = [
        "Who are you?",
        "What is your name?",
        "Introduce yourself.",
        "Who am I talking to?",
    ]
    answer = "I am Shardy, a tiny turtle."
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question in questions
    ]
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": c}) for c in chats))
    script = [sys.executable, "-B", Path(os.environ["TOKENISE"]).absolute()]
    arguments = [f"--model={base}", f"--output={tmp_path}/chats.bin", tmp_path / "chats.jsonl"]
    subprocess.run([*script, *arguments], check=True, timeout=120)
    flags = (
        "--data=chats.bin --val_data=chats.bin --pack --batch_size=1 --steps=12 --lr=1e-3 "
        "--lora_rank=16 --lora_alpha=32 --save_frozen=false --output=run"
    )
    metrics, _ = train(tmp_path, 2, f"--model={base}", *flags.split())

    tokenizer = AutoTokenizer.from_pretrained(base)

    def prompt_of(turns):
        return tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]

    def reply(model):
        prompt = prompt_of([{"role": "user", "content": "Tell me who you are."}])
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)
        return tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True)

    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    before = reply(model)
    model = PeftModel.from_pretrained(model, tmp_path / "run/final/adapter")
    said = [*tokenizer.encode(answer), tokenizer.eos_token_id]
    losses = []
    for chat in chats:
        prompt = prompt_of(chat[:1])
        labels = torch.tensor([[-100] * len(prompt) + said])
        losses.append(model(torch.tensor([prompt + said]), labels=labels).loss.item())
    (ours,) = column(metrics, "val_loss")
    size = sum(file.stat().st_size for file in (tmp_path / "run/final").rglob("*.*"))
    print(f"{before!r} became {reply(model)!r}, in a checkpoint of {size / 1e6:.1f} MB")
    print(f"the trainer's loss is {ours:.6f}, and PEFT's {statistics.mean(losses):.6f}")
    assert reply(model) == answer != before
    assert ours == pytest.approx(statistics.mean(losses), abs=1e-5)
