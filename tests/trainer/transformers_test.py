"""The model and the trainer against transformers' GPT-2 under plain PyTorch."""

import dataclasses
import math
import os
import subprocess
from pathlib import Path

import pytest
import torch
from trainer_job import SMALL_MODEL, column, train, write_text
from transformers import GPT2Config, GPT2LMHeadModel

SEED = 5
SEQ_LEN = 8


@dataclasses.dataclass
class Dump:
    config_path: Path
    initial: dict[str, torch.Tensor]
    perturbed: dict[str, torch.Tensor]
    tokens: torch.Tensor
    logits: torch.Tensor

    def reference(self, weights: dict[str, torch.Tensor]) -> torch.nn.Module:
        model: torch.nn.Module = GPT2LMHeadModel(GPT2Config.from_json_file(self.config_path))
        model.double().load_state_dict(
            {**weights, "lm_head.weight": weights["transformer.wte.weight"]}
        )
        return model


@pytest.fixture(scope="module")
def dump(tmp_path_factory: pytest.TempPathFactory) -> Dump:
    folder = tmp_path_factory.mktemp("model")
    config_path = folder / "config.json"
    # Written by transformers, with every setting that it knows.
    config = GPT2Config.from_dict({**SMALL_MODEL, "n_inner": 48, "layer_norm_epsilon": 1e-4})
    config.to_json_file(config_path, use_diff=False)
    subprocess.run([os.environ["DUMP_GPT2"], config_path, str(SEED), folder / "dump"], check=True)
    return Dump(config_path, *torch.load(folder / "dump", weights_only=False))


def test_names_shapes_and_initial_weights(dump: Dump) -> None:
    theirs = dict(GPT2LMHeadModel(GPT2Config.from_json_file(dump.config_path)).named_parameters())
    assert list(dump.initial) == list(theirs)
    for name, ours in dump.initial.items():
        assert ours.shape == theirs[name].shape, name
        if ours.dim() == 1:
            assert torch.equal(ours, theirs[name]), name
        else:
            # The GPT-2 paper's rule for two layers. transformers 5.9 leaves out the scaling.
            std = 0.01 if "c_proj" in name else 0.02
            assert ours.std().item() == pytest.approx(std, rel=0.15), name


def test_logits(dump: Dump) -> None:
    logits = dump.reference(dump.perturbed)(dump.tokens).logits
    torch.testing.assert_close(dump.logits, logits, rtol=0, atol=1e-10)


def samples(text: bytes) -> list[bytes]:
    return [text[start : start + SEQ_LEN + 1] for start in range(0, len(text) - 1, SEQ_LEN)]


def mean_loss(model: torch.nn.Module, batch: list[bytes]) -> torch.Tensor:
    """Takes samples one at a time, so that there is no padding to get wrong."""
    rows = [torch.tensor(list(sample)) for sample in batch]
    logits = torch.cat([model(row[None, :-1]).logits[0] for row in rows])
    return torch.nn.functional.cross_entropy(logits, torch.cat([row[1:] for row in rows]))


@pytest.mark.parametrize(("name", "lr", "clip"), [("adamw", 0.003, 1.5), ("sgd", 0.1, 0)])
def test_uneven_training(dump: Dump, tmp_path: Path, name: str, lr: float, clip: float) -> None:
    hands = [samples(write_text(tmp_path / f"part{i}", size)) for i, size in enumerate([45, 132])]
    validation = samples(write_text(tmp_path / "val", 38))
    flags = (
        f"--model={dump.config_path} --seed={SEED} --data=part0,part1 --deal=files --shuffle=false "
        f"--seq_len={SEQ_LEN} --batch_size=2 --accumulate=2 --epochs=2 --val_data=val "
        f"--eval_every=4 --optimizer={name} --lr={lr} --min_lr={lr / 10} --schedule=cosine "
        f"--warmup_steps=2 --beta2=0.9 --weight_decay=0.5 --clip={clip}"
    )
    metrics, _ = train(tmp_path, 2, *flags.split())

    model = dump.reference(dump.initial)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": 0.5},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0},
    ]
    optimizer = (
        torch.optim.AdamW(groups, betas=(0.9, 0.9)) if name == "adamw" else torch.optim.SGD(groups)
    )
    expected = []
    for taken, first in enumerate([0, 4, 8, 12, 16] * 2):
        cosine = 0.55 + 0.45 * math.cos(math.pi * (taken - 2) / 8)
        rate = lr * ((taken + 1) / 2 if taken < 2 else cosine)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        loss = mean_loss(model, [sample for hand in hands for sample in hand[first : first + 4]])
        torch.autograd.backward(loss)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)
        optimizer.step()
        step = taken + 1
        expected.append({"step": step, "loss": loss.item(), "grad_norm": norm.item(), "lr": rate})
        if step in (4, 8, 10):
            expected.append({"step": step, "val_loss": mean_loss(model, validation).item()})

    for field in ["step", "lr", "loss", "grad_norm", "val_loss"]:
        assert column(metrics, field) == pytest.approx(column(expected, field), rel=1e-4), field
