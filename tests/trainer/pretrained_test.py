"""Folders that transformers saved, through the trainer and back."""

import json
import os
import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from small_models import LLAMA, MODELS, make, open_folder
from trainer_job import column, run_ranks, train, write_text
from transformers import AutoModelForCausalLM

SEQ_LEN = 8


def samples(text):
    return [text[start : start + SEQ_LEN + 1] for start in range(0, len(text) - 1, SEQ_LEN)]


def mean_loss(model, batch):
    rows = [torch.tensor(list(sample)) for sample in batch]
    logits = torch.cat([model(row[None, :-1]).logits[0] for row in rows])
    return torch.nn.functional.cross_entropy(logits, torch.cat([row[1:] for row in rows]))


def assert_same_logits(folder, model):
    subprocess.run([os.environ["DUMP_LOGITS"], folder, folder / "logits"], check=True, timeout=60)
    tokens, logits = torch.load(folder / "logits", weights_only=False)
    torch.testing.assert_close(logits, model(tokens).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("dtype", "shard"), [(torch.float32, "1GB"), (torch.bfloat16, "9KB"), (torch.float16, "1GB")]
)
def test_logits(tmp_path, name, dtype, shard):
    assert_same_logits(tmp_path, make(tmp_path, name, dtype, max_shard_size=shard))


def test_what_older_versions_saved(tmp_path):
    gpt2 = make(tmp_path / "gpt2", "gpt2")
    file = tmp_path / "gpt2/model.safetensors"
    tensors = {name.removeprefix("transformer."): value for name, value in load_file(file).items()}
    extras = {
        "h.0.attn.bias": torch.ones(1, 1, 4, 4),
        "lm_head.weight": tensors["wte.weight"].clone(),
    }
    save_file(tensors | extras, tmp_path / "renamed")
    (tmp_path / "renamed").replace(file)
    assert_same_logits(tmp_path / "gpt2", gpt2)

    llama = make(tmp_path / "llama", "biased")
    config = {
        **MODELS["biased"],
        "rope_theta": 100,
        "rope_scaling": {"type": "linear", "factor": 2},
    }
    del config["rope_parameters"]
    (tmp_path / "llama/config.json").write_text(
        json.dumps(config, indent=1), "utf-8-sig", newline="\r\n"
    )
    assert_same_logits(tmp_path / "llama", llama)

    gemma = make(tmp_path / "gemma", "gemma3_text")
    config = {**MODELS["gemma3_text"], "sliding_window_pattern": 2, "rope_local_base_freq": 9}
    config |= {"rope_theta": 50, "rope_scaling": {"rope_type": "linear", "factor": 2}}
    del config["rope_parameters"], config["layer_types"]
    (tmp_path / "gemma/config.json").write_text(json.dumps(config))
    assert_same_logits(tmp_path / "gemma", gemma)


@pytest.mark.parametrize(
    ("name", "optimizer_name", "ranks"),
    [
        ("gpt2", "sgd", 3),
        ("llama", "adamw", 2),
        ("tied", "sgd", 2),
        ("biased", "sgd", 1),
        ("mistral", "sgd", 2),
        ("qwen2", "sgd", 3),
        ("qwen3", "sgd", 2),
        ("gemma2", "sgd", 2),
        ("gemma3_text", "sgd", 3),
    ],
)
def test_weights_after_uneven_training(tmp_path, name, optimizer_name, ranks):
    source = tmp_path / "modèle de base"
    model = make(source, name, torch.bfloat16).train()
    (source / "tokenizer.json").write_text("as it was")
    sizes = [20, 70, 0][:ranks]
    hands = [samples(write_text(tmp_path / f"part{i}", size)) for i, size in enumerate(sizes)]
    (rank,) = run_ranks(tmp_path, [[f"--model={source}", "--data=part0"]])
    assert "tokenise" in rank.stderr
    for part in tmp_path.glob("part?"):
        np.save(part, np.fromfile(part, np.uint8))
    lr = {"sgd": 0.1, "adamw": 0.001}[optimizer_name]
    flags = (
        f"--data={','.join(f'part{i}.npy' for i in range(ranks))} --deal=files --shuffle=false "
        f"--seq_len={SEQ_LEN} --batch_size=2 --optimizer={optimizer_name} --lr={lr} --clip=0 "
        f"--output=out --recompute={ranks == 2}"
    )
    metrics, _ = train(tmp_path, ranks, f"--model={source}", *flags.split())

    kind = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[optimizer_name]
    optimizer = kind(model.parameters(), lr=lr, weight_decay=0)
    losses = []
    for first in range(0, max(map(len, hands)), 2):
        optimizer.zero_grad()
        loss = mean_loss(model, [sample for hand in hands for sample in hand[first : first + 2]])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert column(metrics, "loss") == pytest.approx(losses, rel=1e-5)
    trained = open_folder(tmp_path / "out/final")
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), rtol=0, atol=2e-5)
    assert (tmp_path / "out/final/tokenizer.json").read_text() == "as it was"


@pytest.mark.parametrize(
    ("name", "precision"), [("gpt2", "fp32"), ("tied", "fp32"), ("llama", "bf16")]
)
def test_lora_is_merged_on_request(tmp_path, name, precision):
    base = make(tmp_path / "base", name)
    text = samples(write_text(tmp_path / "text", 90))
    flags = f"--data=text --val_data=text --seq_len={SEQ_LEN} --lora_rank=2 --lr=0.01".split()
    flags += [f"--precision={precision}"]
    metrics, _ = train(tmp_path, 2, *flags, "--model=base", "--steps=8", "--output=out")
    (tuned,) = column(metrics, "val_loss")
    assert tuned < mean_loss(base, text).item() - 0.2
    with pytest.raises(OSError, match="no file named"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "out/final")

    again, _ = train(tmp_path, 2, *flags, "--model=out/final", "--steps=0")
    assert column(again, "val_loss") == [tuned]
    train(
        tmp_path,
        2,
        *flags,
        "--model=base",
        "--steps=8",
        "--output=out",
        "--resume=out",
        "--merge_lora",
    )
    merged = mean_loss(open_folder(tmp_path / "out/final"), text).item()
    assert merged == pytest.approx(tuned, rel=1e-5 if precision == "fp32" else 1e-2)
    _, output = train(tmp_path, 2, *flags, "--model=base", "--steps=9", "--resume=out")
    assert "resumed from out/step-8" in output


def test_a_preset_opens_in_transformers(tmp_path):
    text = samples(write_text(tmp_path / "text", 60))
    flags = f"--model=tiny --data=text --val_data=text --seq_len={SEQ_LEN} --output=out"
    metrics, _ = train(tmp_path, 2, *flags.split())
    loss = mean_loss(open_folder(tmp_path / "out/final"), text).item()
    assert column(metrics, "val_loss") == pytest.approx([loss], rel=1e-5)


def test_every_rank_names_what_is_wrong_with_a_folder(tmp_path):
    def assert_refused(*fragments):
        for rank in run_ranks(tmp_path, [["--model=base", "--data=mock", "--steps=1"]] * 2):
            assert rank.status == 1
            assert all(fragment in rank.stderr for fragment in fragments), rank.stderr

    make(tmp_path / "base", "llama", max_shard_size="20KB")
    config = tmp_path / "base/config.json"
    config.write_text(json.dumps({**LLAMA, "num_hidden_layers": 3}))
    assert_refused("'base'", "Missing: model.layers.2.")
    config.write_text(json.dumps({**LLAMA, "intermediate_size": 41}))
    assert_refused("base/model-0", "with shape [32, 40], where [32, 41] is needed")
    config.write_text(json.dumps({**LLAMA, "tie_word_embeddings": True}))
    assert_refused("different values for 'lm_head.weight'")
    config.write_text(json.dumps(LLAMA))
    last = max((tmp_path / "base").glob("model-*"))
    os.truncate(last, last.stat().st_size - 1)
    assert_refused(last.name, "truncated")
    last.unlink()
    assert_refused(last.name, "No such file")
