"""Muon, 1-bit Adam and FP8 in the trainer."""

import random

import pytest
import torch
from examples_and_losses import losses_of_sgd, mean_loss
from small_models import GROUPED, make, open_folder
from team_runs import FLAGS, GPT2, layout, losses_in, write_data
from trainer_job import column, train

# Sizes that suit FP8, also once they are halved.
LLAMA = {**GROUPED, "hidden_size": 64, "intermediate_size": 96}
MIXTRAL = {**LLAMA, "model_type": "mixtral", "num_local_experts": 4, "router_aux_loss_coef": 0.0}
ONE_BIT = ["--optimizer=onebit_adam", "--onebit_after=2", "--lr=0.003"]


def distance(first, second):
    """Between two models' weights."""
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return torch.cat([(a - b).flatten() for a, b in pairs]).norm().item()


@pytest.mark.parametrize(("settings", "ranks"), [(LLAMA, 3), (GPT2, 2)])
def test_muon_equals_pytorchs(tmp_path, settings, ranks):
    model = make(tmp_path / "base", settings)
    examples = write_data(tmp_path)
    flags = [*FLAGS, "--optimizer=muon", "--lr=0.01", "--weight_decay=0.1", "--beta2=0.99"]
    metrics, _ = train(tmp_path, ranks, *flags, "--output=run")

    matrices = {name: each for name, each in model.named_parameters() if each.dim() == 2}
    in_blocks = [
        matrices.pop(name) for name in list(matrices) if ".h." in name or ".layers." in name
    ]
    vectors = [each for each in model.parameters() if each.dim() == 1]
    rest = [{"params": list(matrices.values())}, {"params": vectors, "weight_decay": 0}]
    optimizers = [
        torch.optim.Muon(in_blocks, 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 0.01, (0.9, 0.99), weight_decay=0.1),
    ]
    for own in column(metrics, "loss"):
        model.zero_grad()
        loss = mean_loss(model, examples)
        assert own == pytest.approx(loss.item(), rel=2e-3)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for optimizer in optimizers:
            optimizer.step()
    # The iteration is in bf16, where the order of a sum decides a rounding.
    moved = distance(open_folder(tmp_path / "base"), model)
    assert distance(open_folder(tmp_path / "run/final"), model) < 0.05 * moved


def test_one_bit_adam_starts_as_adamw_sends_less_and_resumes_exactly(tmp_path):
    make(tmp_path / "base", LLAMA)
    write_data(tmp_path)
    flags = [*FLAGS, "--replicas=2", "--epochs=6", "--accumulate=2", "--precision=bf16"]
    adamw, _ = train(tmp_path, 2, *flags, "--optimizer=adamw", "--lr=0.003", "--save=false")
    whole, _ = train(tmp_path, 2, *flags, *ONE_BIT, "--save_every=5", "--output=run")
    assert column(whole, "loss")[:3] == column(adamw, "loss")[:3]
    assert column(whole, "val_loss")[0] < column(whole, "loss")[0] - 1
    traffic = column(whole, "replica_traffic_bytes")
    assert traffic[:2] == column(adamw, "replica_traffic_bytes")[:2]
    assert all(0 < 25 * each < traffic[0] for each in traffic[2::2])
    rest, _ = train(
        tmp_path, 2, "--model=base", "--resume=run/step-5", "--output=again", "--precision=bf16"
    )
    assert losses_in(rest) == losses_in(whole)[5:]


@pytest.mark.parametrize("settings", [LLAMA, {**GPT2, "n_embd": 96}], ids=["llama", "gpt2"])
def test_fp8_is_close_to_transformers(tmp_path, settings):
    model = make(tmp_path / "base", settings)
    examples = write_data(tmp_path)
    metrics, output = train(tmp_path, 3, *FLAGS, "--precision=fp8", "--summary", "--save=false")
    assert losses_in(metrics) == pytest.approx(losses_of_sgd(model, examples), rel=2e-2)
    assert " FP8 " in output.split("bytes per rank")[1]


@pytest.mark.parametrize("seed", range(4))
def test_random_combinations_resume_on_another_number_of_ranks(tmp_path, seed):
    dice = random.Random(seed)
    make(tmp_path / "base", MIXTRAL if seed == 3 else LLAMA)
    write_data(tmp_path)
    axis = [
        "--tensor_parallel=2",
        "--pipeline_parallel=2",
        "--context_parallel=2",
        "--expert_parallel=2",
    ][seed]
    flags = (
        f"--replicas=2 {axis} --recompute={dice.random() < 0.5} --pipeline_schedule=zero_bubble "
        f"--offload={dice.choice(['none', 'cpu', 'nvme'])} --offload_dir=swap --precision=fp8 "
        f"--strategy={dice.choice(['zero3', 'zero2', 'zero1'])} --epochs=5 --save_every=3"
    ).split() + (ONE_BIT if seed != 2 else ["--optimizer=muon", "--lr=0.003"])
    whole, _ = train(tmp_path, 4, *FLAGS, *flags, "--output=run")
    assert losses_in(whole) == sorted(losses_in(whole), reverse=True)
    again = ["--model=base", "--resume=run/step-3", "--output=again", "--precision=fp8"]
    again += [*layout(1, 1), "--pipeline_parallel=1", "--expert_parallel=1", "--replicas=3"]
    rest, _ = train(tmp_path, 3, *again)
    assert losses_in(rest)[0] == pytest.approx(losses_in(whole)[3], rel=1e-2)
    # From then on, other replicas compress differently.
    assert losses_in(rest) == pytest.approx(losses_in(whole)[3:], rel=0.1)
