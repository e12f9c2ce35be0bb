"""The flags that choose how the model is sharded, rounded, recomputed and adapted."""

import dataclasses
import math
from pathlib import Path

import pytest
from trainer_job import Metrics, column, train, write_text

SAMPLES_PER_STEP = 4


@dataclasses.dataclass
class Runs:
    """Runs that see the same samples in each step. In an epoch's last, only rank 0 has one."""

    folder: Path

    def __call__(self, *flags: str, ranks: int = 2) -> Metrics:
        common = ("--data=text", "--val_data=val", "--epochs=2", "--lr=0.003", "--weight_decay=0.1")
        batch_size = f"--batch_size={SAMPLES_PER_STEP // ranks}"
        return train(self.folder, ranks, *common, batch_size, *flags)[0]


@pytest.fixture(scope="module")
def run(tmp_path_factory: pytest.TempPathFactory) -> Runs:
    folder = tmp_path_factory.mktemp("runs")
    write_text(folder / "text", 400)
    write_text(folder / "val", 70)
    return Runs(folder)


@pytest.fixture(scope="module")
def default(run: Runs) -> Metrics:
    metrics = run()
    assert column(metrics, "active_ranks") == ([2] * 6 + [1]) * 2
    return metrics


def assert_close(
    actual: Metrics, expected: Metrics, losses: float = 1e-4, norm: float = 1e-4
) -> None:
    for name, rel in [("loss", losses), ("grad_norm", norm), ("val_loss", losses)]:
        assert column(actual, name) == pytest.approx(column(expected, name), rel=rel), name


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("--strategy=zero2", 2),
        ("--strategy=zero1", 2),
        ("--strategy=ddp", 2),
        ("--offload=cpu", 2),
        ("--offload=cpu --offload_optimizer_only", 1),
        ("--offload=nvme --offload_dir=swap --offload_budget_mib=1", 2),
        ("--replicas=2", 4),
        ("--recompute", 2),
        ("--strategy=zero1 --replicas=2 --recompute", 4),
    ],
)
def test_layouts_give_the_defaults_losses(
    run: Runs, default: Metrics, flags: str, ranks: int
) -> None:
    assert_close(run(*flags.split(), ranks=ranks), default)


@pytest.mark.parametrize("flag", ["--dropout=0.3", "--lora_rank=4"])
def test_recompute_changes_nothing(run: Runs, flag: str) -> None:
    assert_close(run(flag, "--recompute"), run(flag))


@pytest.mark.parametrize(("precision", "epsilon"), [("bf16", 2**-7), ("fp16", 2**-10)])
def test_half_precision_stays_close(
    run: Runs, default: Metrics, precision: str, epsilon: float
) -> None:
    metrics = run(f"--precision={precision}")
    assert column(metrics, "loss") != column(default, "loss")
    # Rounding averages out in a loss, but moves the norm by up to about two epsilons.
    assert_close(metrics, default, losses=epsilon / 2, norm=4 * epsilon)


def test_fp16_skips_the_steps_that_overflow(tmp_path: Path) -> None:
    # Each step trains this one target, whose gradient is too large for the first loss scales.
    write_text(tmp_path / "text", 2)
    flags = ("--data=text", "--seq_len=1", "--batch_size=1", "--steps=12", "--precision=fp16")
    metrics, _ = train(tmp_path, 2, *flags)

    losses = column(metrics, "loss")
    skipped = [line["grad_norm"] is None for line in metrics].index(False)
    assert skipped > 0
    assert losses[: skipped + 1] == [losses[0]] * (skipped + 1)
    assert math.isfinite(losses[-1]) and losses[-1] < losses[0]


def test_lora_starts_at_the_base_model_and_learns(run: Runs, default: Metrics) -> None:
    metrics = run("--lora_rank=4")
    losses = column(metrics, "loss")
    assert losses[0] == pytest.approx(default[0]["loss"], rel=1e-6)
    assert losses[-1] < losses[0] - 0.1


def test_lora_leaves_the_base_weights_alone(run: Runs) -> None:
    # This decay would zero any matrix that the optimizer held, and the step adds next to nothing.
    flags = ("--lora_rank=4", "--lr=1e-9", "--weight_decay=1e9")
    before, after = (column(run(*flags, f"--steps={steps}"), "val_loss") for steps in (0, 2))
    assert after == pytest.approx(before, rel=1e-6)


def test_summary_lists_the_units(tmp_path: Path) -> None:
    flags = ("--data=mock", "--steps=0")
    assert "transformer.h.1" in train(tmp_path, 2, *flags, "--summary")[1]
    assert "transformer.h.1" not in train(tmp_path, 2, *flags)[1]
