"""Lockstep against PyTorch's FSDP2, each on two CPU ranks, from the same weights and batches."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

MODEL = {
    "model_type": "gpt2",
    # Odd, so that shards are padded.
    "vocab_size": 101,
    "n_positions": 15,
    "n_embd": 32,
    "n_layer": 2,
    "n_head": 2,
    # One operator, as in our model. The default would round to bf16 after each of its terms.
    "activation_function": "gelu_pytorch_tanh",
    "attn_pdrop": 0,
    "embd_pdrop": 0,
    "resid_pdrop": 0,
}

OPTIMIZERS = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01},
    # The keys' bias has a gradient of zero. The default eps would turn its rounding into steps.
    "AdamW": {"lr": 0.002, "eps": 1e-5, "weight_decay": 0.1},
}

# The dtypes of parameters and of reductions.
POLICIES = {
    "fp32": ("float32", "float32"),
    "bf16": ("bfloat16", "bfloat16"),
    "bf16_reduced_in_fp32": ("bfloat16", "float32"),
}


@dataclasses.dataclass(frozen=True)
class Gap:
    """How far one run is from another, at worst."""

    # Over all steps and ranks.
    loss: float
    # Over all parameters: the L2 norm of the difference, as a part of what training changed.
    weights: float


FP32_BOUND = Gap(loss=1e-5, weights=1e-4)
BF16_BOUND = Gap(loss=1e-3, weights=1e-2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("runs")
    cases = {
        f"{optimizer}-{policy}": {
            "optimizer": optimizer,
            "options": options,
            "param_dtype": param_dtype,
            "reduce_dtype": reduce_dtype,
        }
        for optimizer, options in OPTIMIZERS.items()
        for policy, (param_dtype, reduce_dtype) in POLICIES.items()
    }
    (folder / "config.json").write_text(json.dumps(MODEL))
    (folder / "plan.json").write_text(json.dumps({"steps": 8, "batch_size": 3, "cases": cases}))
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    for program in [
        [os.environ["TRAIN_WITH_LOCKSTEP"]],
        [sys.executable, "-B", Path(__file__).with_name("train_with_fsdp2.py")],
    ]:
        command = [os.environ["LOCKSTEP"], "run", "--nproc=2", "--", *program, folder]
        subprocess.run(command, env=env, check=True, timeout=200)
    return folder


def gap(folder: Path, run: str, reference: str) -> Gap:
    (_, initial), (losses, weights), (their_losses, their_weights) = (
        torch.load(folder / name, weights_only=False) for name in ("inputs", run, reference)
    )
    assert list(weights) == list(their_weights)
    errors = [
        torch.dist(weights[name], theirs) / torch.dist(initial[name], theirs)
        for name, theirs in their_weights.items()
    ]
    found = Gap((losses - their_losses).abs().max().item(), torch.stack(errors).max().item())
    print(f"{run} against {reference}: {found}")
    return found


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_losses_and_final_weights(folder: Path, optimizer: str, policy: str) -> None:
    found = gap(folder, f"{optimizer}-{policy}.lockstep", f"{optimizer}-{policy}.fsdp2")
    bound = FP32_BOUND if policy == "fp32" else BF16_BOUND
    assert found.loss <= bound.loss
    assert found.weights <= bound.weights


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_run_in_fp32_is_further_from_their_bf16(folder: Path, optimizer: str) -> None:
    theirs = f"{optimizer}-bf16.fsdp2"
    in_fp32, in_bf16 = (gap(folder, f"{optimizer}-{p}.lockstep", theirs) for p in ("fp32", "bf16"))
    assert in_fp32.weights > in_bf16.weights
