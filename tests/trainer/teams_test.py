"""Tensor, sequence and context parallelism, against transformers."""

import random

import pytest
import torch
from examples_and_losses import losses_of_sgd, mean_loss, with_new_adapter
from small_models import MODELS, make, open_folder
from team_runs import FLAGS, GPT2, GROUPED, layout, losses_in, write_data
from trainer_job import column, run_ranks, train


@pytest.mark.parametrize("settings", [GPT2, GROUPED], ids=["gpt2", "llama"])
@pytest.mark.parametrize(
    ("teams", "context", "tensor"),
    [(1, 1, 2), (1, 1, 3), (1, 1, 4), (1, 3, 1), (1, 4, 1), (3, 2, 1), (2, 2, 2)],
)
def test_layouts_equal_transformers(tmp_path, settings, teams, context, tensor):
    """The first team has three batches, the second one, and a third none."""
    model = make(tmp_path / "base", settings)
    examples = write_data(tmp_path)
    flags = [*FLAGS, *layout(context, tensor), "--output=run", f"--fused={tensor != 3}"]
    metrics, _ = train(tmp_path, teams * context * tensor, *flags)
    expected = losses_of_sgd(model, examples)
    assert losses_in(metrics) == pytest.approx(expected, rel=1e-5)
    assert metrics[0]["tokens"] == sum((labels[0, 1:] >= 0).sum() for _, labels in examples)
    saved = open_folder(tmp_path / "run/final")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("seed", range(len(MODELS)))
def test_every_family_in_random_combinations(tmp_path, seed):
    dice = random.Random(seed)
    name = list(MODELS)[seed]
    model = make(tmp_path / "base", name)
    examples = write_data(tmp_path)
    teams, context, tensor = dice.choice([(1, 2, 2), (2, 1, 2), (1, 3, 2)])
    strategy = dice.choice(["zero3", "zero2", "zero1", "ddp"])
    flags = (
        f"--pack={dice.random() < 0.5} --fused={dice.random() < 0.5} --save=false "
        f"--sequence_parallel={dice.random() < 0.7} --recompute={dice.random() < 0.5} "
        f"--offload={dice.choice(['none', 'cpu', 'nvme'])} --offload_dir=swap "
        f"--strategy={strategy} --replicas={1 if strategy == 'ddp' else dice.randint(1, teams)}"
    ).split()
    if seed % 2 == 0:
        model = with_new_adapter(model, tmp_path / "start", target_modules="all-linear", r=2)
        flags.append("--adapter=start")
    metrics, _ = train(tmp_path, teams * context * tensor, *FLAGS, *layout(context, tensor), *flags)
    assert losses_in(metrics) == pytest.approx(losses_of_sgd(model, examples), rel=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision(tmp_path, precision):
    model = make(tmp_path / "base", GROUPED)
    examples = write_data(tmp_path)
    metrics, _ = train(
        tmp_path, 4, *FLAGS, *layout(2, 2), f"--precision={precision}", "--save=false"
    )
    assert losses_in(metrics) == pytest.approx(losses_of_sgd(model, examples), rel=1e-2)


def test_a_run_goes_on_under_any_other_layout(tmp_path):
    make(tmp_path / "base", GPT2)
    examples = write_data(tmp_path)
    flags = [*FLAGS, "--optimizer=adamw", "--lr=0.003", "--deal=samples", "--save_every=1"]
    whole, _ = train(tmp_path, 4, *flags, *layout(2, 2), "--output=run")
    for ranks, context, tensor in [(1, 1, 1), (3, 1, 3), (4, 2, 1)]:
        again = ["--model=base", "--resume=run/step-1", f"--output=on-{ranks}"]
        rest, _ = train(tmp_path, ranks, *again, *layout(context, tensor))
        assert losses_in(rest) == pytest.approx(losses_in(whole)[1:], rel=1e-5)
    loss = mean_loss(open_folder(tmp_path / "on-3/final"), examples).item()
    assert loss == pytest.approx(losses_in(whole)[-1], rel=1e-5)


def test_dropout_survives_recomputation_and_a_resume(tmp_path):
    flags = ["--data=mock", "--seq_len=15", "--steps=3", "--dropout=0.2", *layout(2, 2)]
    whole, _ = train(tmp_path, 4, *flags, "--output=run", "--save_every=1")
    rest, _ = train(tmp_path, 4, *flags, "--resume=run/step-1", "--recompute")
    assert column(rest, "loss") == pytest.approx(column(whole, "loss")[1:], rel=1e-6)


def test_a_fresh_model_and_its_sample(tmp_path):
    (tmp_path / "text").write_text("shard gather reduce " * 9)
    flags = ["--data=text", "--seq_len=8", "--steps=2", "--sample_tokens=12", "--save=false"]
    alone, _ = train(tmp_path, 1, *flags)
    cut, output = train(tmp_path, 4, *flags, *layout(2, 2))
    assert column(cut, "loss") == pytest.approx(column(alone, "loss"), rel=1e-5)
    assert "sample:" in output


@pytest.mark.parametrize(
    ("ranks", "flags", "message"),
    [
        (3, layout(1, 2), "--tensor_parallel (2) must divide the number of ranks (3)"),
        (3, layout(1, 3), "--tensor_parallel (3) must divide the model's 2 heads"),
        (2, [*layout(2, 1), "--replicas=2"], "must divide the number of teams (1)"),
        (1, layout(0, 1), "--context_parallel must be at least 1"),
    ],
)
def test_layouts_that_cannot_be(tmp_path, ranks, flags, message):
    for rank in run_ranks(tmp_path, [["--data=mock", "--seq_len=8", "--steps=1", *flags]] * ranks):
        assert rank.status == 1
        assert message in rank.stderr
