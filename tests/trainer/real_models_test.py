"""Published models, which this downloads. It is not among the default tests."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from trainer_job import column, train
from transformers import AutoModelForCausalLM, AutoTokenizer

SEQ_LEN = 64


def mean_loss(model, tokens):
    rows = [torch.tensor(tokens[i : i + SEQ_LEN + 1]) for i in range(0, len(tokens) - 1, SEQ_LEN)]
    with torch.no_grad():
        logits = torch.cat([model(row[None, :-1]).logits[0] for row in rows])
    return torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:])).item()


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_loss_fine_tuning_and_the_way_back(tmp_path, name):
    files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
    folder = snapshot_download(name, allow_patterns=files, ignore_patterns=["*/*"])
    text = " ".join(Path("LICENSE").read_text().split())[:2500]
    tokens = AutoTokenizer.from_pretrained(folder).encode(text)
    torch.tensor(tokens, dtype=torch.uint16).numpy().tofile(tmp_path / "a.bin")
    flags = [
        f"--model={folder}",
        "--data=a.bin",
        "--val_data=a.bin",
        f"--seq_len={SEQ_LEN}",
        "--batch_size=1",
    ]

    (before,) = column(train(tmp_path, 2, *flags, "--steps=0")[0], "val_loss")
    theirs = mean_loss(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokens)
    metrics, _ = train(tmp_path, 2, *flags, "--steps=8", "--lr=5e-5", "--output=out")
    (after,) = column(metrics, "val_loss")
    final = tmp_path / "out/final"
    theirs_after = mean_loss(AutoModelForCausalLM.from_pretrained(final), tokens)
    print(f"{name}: {before} (transformers {theirs}), then {after} ({theirs_after})")
    assert before == pytest.approx(theirs, abs=1e-4)
    assert after < before - 0.1
    assert after == pytest.approx(theirs_after, abs=1e-4)
    assert AutoTokenizer.from_pretrained(final).encode(text) == tokens
