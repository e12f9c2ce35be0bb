"""Published models, which this downloads. It is not among the default tests."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from trainer_job import column, train
from transformers import AutoModelForCausalLM, AutoTokenizer

SEQ_LEN = 64
LR = 5e-5


def samples(tokens):
    return [torch.tensor(tokens[i : i + SEQ_LEN + 1]) for i in range(0, len(tokens) - 1, SEQ_LEN)]


def mean_loss(model, rows):
    logits = torch.cat([model(row[None, :-1]).logits[0] for row in rows])
    return torch.nn.functional.cross_entropy(logits, torch.cat([row[1:] for row in rows]))


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_fine_tuning_on_uneven_ranks_and_the_way_back(tmp_path, name):
    files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
    folder = snapshot_download(name, allow_patterns=files, ignore_patterns=["*/*"])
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
