"""Whole runs of the trainer, on real processes."""

import itertools
import json
import math
from pathlib import Path

import pytest
from trainer_job import column, read_metrics, run_ranks, train, write_text

# With these, a file of 8 * n + 1 bytes gives n steps.
ONE_SAMPLE_A_STEP = ("--seq_len=8", "--batch_size=1")


def test_losses_do_not_depend_on_how_a_step_is_split(tmp_path: Path) -> None:
    write_text(tmp_path / "data/a.txt", 400)
    write_text(tmp_path / "data/b.txt", 187)
    write_text(tmp_path / "data/empty.txt", 0)
    write_text(tmp_path / "val.txt", 70)
    flags = ("--data=data", "--val_data=val.txt", "--eval_every=7", "--epochs=2", "--lr=0.003")

    alone, _ = train(tmp_path, 1, *flags, "--batch_size=6")
    assert sum(column(alone, "tokens")) == 2 * (399 + 186)
    assert column(alone, "loss")[-1] < column(alone, "loss")[0] - 1
    for ranks, batch_size, accumulate in [(2, 3, 1), (3, 1, 2)]:
        split = (f"--batch_size={batch_size}", f"--accumulate={accumulate}")
        sharded, _ = train(tmp_path, ranks, *flags, *split)
        # Each epoch's last step has one sample.
        assert column(sharded, "active_ranks") == ([ranks] * 6 + [1]) * 2
        for name in ["step", "tokens", "loss", "grad_norm", "val_loss"]:
            assert column(sharded, name) == pytest.approx(column(alone, name), rel=1e-4)


def test_rank_0_reports_after_it_has_joined(tmp_path: Path) -> None:
    write_text(tmp_path / "short", 17)
    write_text(tmp_path / "long", 36)
    flags = ("--data=short,long", "--deal=files", "--shuffle=false", "--epochs=2")
    metrics, output = train(tmp_path, 2, *ONE_SAMPLE_A_STEP, *flags, "--sample_tokens=20")

    assert column(metrics, "step") == list(range(1, 11))
    assert column(metrics, "active_ranks") == [2, 2, 1, 1, 1] * 2
    assert column(metrics, "tokens") == [16, 16, 8, 8, 3] * 2
    for line in metrics:
        assert " ".join(line) == (
            "step loss tokens active_ranks lr grad_norm step_s exposed_s peak_memory_bytes"
        )
        assert all(math.isfinite(value) and value > 0 for value in line.values())
    assert "rank 0 ran out of data before step 3" in output
    assert "rank 0 ran out of data before step 8" in output
    assert "step 10/10" in output
    assert len(output.partition("sample:\n")[2].rstrip("\n")) > 1


@pytest.mark.parametrize("limits", [["--steps=7"], ["--steps=7", "--epochs=9"]])
def test_steps_end_a_run_in_which_ranks_have_joined(tmp_path: Path, limits: list[str]) -> None:
    write_text(tmp_path / "short", 9)
    write_text(tmp_path / "long", 33)
    # Rank 2 has no file at all.
    metrics, _ = train(
        tmp_path, 3, *ONE_SAMPLE_A_STEP, "--data=short,long", "--deal=files", *limits
    )
    assert column(metrics, "active_ranks") == [2, 1, 1, 1, 2, 1, 1]


def test_epochs_end_a_run_before_steps(tmp_path: Path) -> None:
    write_text(tmp_path / "text", 17)
    metrics, _ = train(tmp_path, 1, *ONE_SAMPLE_A_STEP, "--data=text", "--steps=9", "--epochs=2")
    assert column(metrics, "step") == [1, 2, 3, 4]


def test_a_seed_fixes_a_run_with_dropout(tmp_path: Path) -> None:
    def losses(*flags: str) -> list[float]:
        return column(train(tmp_path, 2, "--data=mock", "--steps=3", *flags)[0], "loss")

    with_dropout = losses("--dropout=0.5")
    assert losses("--dropout=0.5") == with_dropout
    assert losses("--dropout=0.5", "--seed=1") != with_dropout
    assert losses() != with_dropout


def test_zero_steps_only_evaluate(tmp_path: Path) -> None:
    metrics, _ = train(tmp_path, 2, "--data=mock", "--val_data=mock", "--steps=0", "--model=tiny")
    assert metrics == [{"step": 0, "val_loss": pytest.approx(math.log(256), abs=0.1)}]


def test_paths_are_the_users_under_bazel_run_and_metrics_are_appended(tmp_path: Path) -> None:
    home = tmp_path / "mes données"
    write_text(home / "été 1.txt", 9)
    (home / "run.flags").write_text("--data=été 1.txt\n--metrics=mesures é.jsonl\n")
    (home / "mesures é.jsonl").write_text('{"step": 99}\n')
    (rank,) = run_ranks(
        tmp_path, [["--flagfile=run.flags"]], {"BUILD_WORKING_DIRECTORY": str(home)}
    )
    assert rank.status == 0, rank.stderr
    assert column(read_metrics(home / "mesures é.jsonl"), "step") == [99, 1]


def test_help_lists_the_flags(tmp_path: Path) -> None:
    (rank,) = run_ranks(tmp_path, [["--help"]])
    assert "--warmup_steps" in rank.stdout


def test_both_transports_give_the_same_run(tmp_path: Path) -> None:
    flags = ["--data=mock", "--steps=4", "--accumulate=2"]
    shared, gloo = (
        train(tmp_path, 3, *flags, f"--transport={name}")[0] for name in ["shm", "gloo"]
    )
    for name in ["loss", "grad_norm"]:
        assert column(shared, name) == pytest.approx(column(gloo, name), rel=1e-6)


def test_the_trace_shows_every_ranks_work_and_agrees_with_the_metrics(tmp_path: Path) -> None:
    metrics, _ = train(tmp_path, 2, "--data=mock", "--steps=20", "--trace=trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    for rank in range(2):
        spans = [event for event in events if event["pid"] == rank and event["ph"] == "X"]
        names = [span["name"] for span in spans]
        assert names.count("step") == 20
        assert names.count("reduce") == 20 * 3
        assert {"compute", "gather", "wait for a gather's data"} <= set(names)
        own = [span for span in spans if span["tid"] == 0]
        assert all(a["ts"] + a["dur"] == b["ts"] for a, b in itertools.pairwise(own))
    waited = sum(event["dur"] for event in events if event.get("cat") == "wait") / 2e6
    assert 0 < sum(column(metrics, "exposed_s")) < waited + 1e-3
