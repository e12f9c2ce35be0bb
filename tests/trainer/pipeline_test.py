"""Pipelines, against transformers."""

import json
import random

import pytest
import torch
from examples_and_losses import losses_of_sgd, with_new_adapter, write_examples
from small_models import MODELS, make, open_folder
from team_runs import FLAGS, GPT2, GROUPED, layout, losses_in, write_data
from trainer_job import column, run_ranks, train

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble"]
# GPT-2's head is tied to its embedding, and this Llama's is not.
DEEP = [{**GPT2, "n_layer": 6}, {**GROUPED, "num_hidden_layers": 6}]


def pipeline(stages, schedule):
    return [f"--pipeline_parallel={stages}", f"--pipeline_schedule={schedule}"]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("stages", [2, 3, 4])
def test_each_schedule_equals_transformers(tmp_path, stages, schedule):
    model = make(tmp_path / "base", DEEP[(stages + SCHEDULES.index(schedule)) % 2])
    examples = write_data(tmp_path)
    metrics, _ = train(tmp_path, stages, *FLAGS, *pipeline(stages, schedule), "--output=run")
    assert losses_in(metrics) == pytest.approx(losses_of_sgd(model, examples), rel=1e-5)
    saved = open_folder(tmp_path / "run/final")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_uneven_pipelines_that_are_sharded_and_cut(tmp_path, schedule):
    """In each epoch's first step the two hold 5 and 1 micro-batches, and in its second 1 and 0."""
    model = make(tmp_path / "base", DEEP[SCHEDULES.index(schedule) // 2])
    first = write_examples(tmp_path / "a.bin", [12, 3, 16, 2, 9, 6])
    second = write_examples(tmp_path / "b.bin", [7])
    flags = [
        *FLAGS,
        "--batch_size=1",
        "--accumulate=5",
        "--shuffle=false",
        "--epochs=2",
        "--save=false",
    ]
    metrics, _ = train(tmp_path, 8, *flags, *pipeline(2, schedule), *layout(1, 2))
    assert column(metrics, "active_ranks") == [8, 4] * 2
    expected = losses_of_sgd(model, first + second, [first[:5] + second, first[5:]] * 2)
    assert losses_in(metrics) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("seed", range(len(MODELS)))
def test_every_family_in_random_combinations(tmp_path, seed):
    dice = random.Random(seed)
    model = make(tmp_path / "base", list(MODELS)[seed])
    examples = write_data(tmp_path)
    teams, context, tensor = dice.choice([(1, 2, 1), (3, 1, 1), (1, 1, 2), (2, 1, 1)])
    flags = (
        f"--pack={dice.random() < 0.5} --fused={dice.random() < 0.5} --output=run "
        f"--recompute={dice.random() < 0.5} --offload={dice.choice(['none', 'cpu', 'nvme'])} "
        f"--offload_dir=swap --strategy={dice.choice(['zero3', 'zero2', 'zero1', 'ddp'])}"
    ).split() + pipeline(2, SCHEDULES[seed % 4])
    if seed % 3 == 0:
        model = with_new_adapter(model, tmp_path / "start", target_modules="all-linear", r=2)
        flags += ["--adapter=start", f"--save_frozen={seed == 0}"]
    metrics, _ = train(
        tmp_path, 2 * teams * context * tensor, *FLAGS, *layout(context, tensor), *flags
    )
    assert losses_in(metrics) == pytest.approx(losses_of_sgd(model, examples), rel=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision(tmp_path, precision):
    model = make(tmp_path / "base", GPT2)
    examples = write_data(tmp_path)
    flags = [*FLAGS, *pipeline(2, "zero_bubble"), f"--precision={precision}", "--save=false"]
    metrics, _ = train(tmp_path, 4, *flags)
    assert losses_in(metrics) == pytest.approx(losses_of_sgd(model, examples), rel=1e-2)


def test_a_run_goes_on_under_any_other_layout(tmp_path):
    make(tmp_path / "base", DEEP[0])
    write_data(tmp_path)
    flags = [*FLAGS, "--optimizer=adamw", "--lr=0.003", "--deal=samples", "--save_every=1"]
    whole, _ = train(tmp_path, 4, *flags, *pipeline(2, "interleaved"), "--output=run")
    for ranks, stages, tensor in [(3, 3, 1), (2, 1, 2), (4, 2, 2)]:
        again = ["--model=base", "--resume=run/step-1", f"--output=on-{ranks}", *layout(1, tensor)]
        rest, _ = train(tmp_path, ranks, *again, *pipeline(stages, "1f1b"))
        assert losses_in(rest) == pytest.approx(losses_in(whole)[1:], rel=1e-5)


def test_a_fresh_model_its_sample_and_its_trace(tmp_path):
    (tmp_path / "text").write_text("shard gather reduce " * 9)
    flags = [
        "--data=text",
        "--seq_len=8",
        "--batch_size=2",
        "--accumulate=3",
        "--steps=2",
        "--save=false",
    ]
    alone, _ = train(tmp_path, 1, *flags)
    more = ["--sample_tokens=12", "--trace=trace.json", *pipeline(2, "zero_bubble")]
    piped, output = train(tmp_path, 2, *flags, *more)
    assert column(piped, "loss") == pytest.approx(column(alone, "loss"), rel=1e-5)
    assert "sample:" in output
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    for rank, tasks in enumerate(["F0 F1 B0 F2 B1 B2", "F0 I0 F1 I1 W0 F2 I2 W1 W2"]):
        row = [e["name"] for e in events if e["ph"] == "X" and (e["pid"], e["tid"]) == (rank, 0)]
        assert row == tasks.split() * 2


@pytest.mark.parametrize(
    ("ranks", "flags", "message"),
    [
        (3, pipeline(2, "1f1b"), "--pipeline_parallel (2) times"),
        (3, pipeline(3, "interleaved"), "has 6 legs under this schedule, and the model only 4"),
        (1, pipeline(1, "dual"), "must be one of 1f1b, gpipe, interleaved, zero_bubble"),
    ],
)
def test_pipelines_that_cannot_be(tmp_path, ranks, flags, message):
    for rank in run_ranks(tmp_path, [["--data=mock", "--seq_len=8", "--steps=1", *flags]] * ranks):
        assert rank.status == 1
        assert message in rank.stderr
