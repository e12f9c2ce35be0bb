"""The benchmark's arithmetic, and its measurements on a smaller model."""

import dataclasses

import pytest
from memory import DEEP, GPT2_XL, measure_build, measure_strategy, zero_formula

SMALLER = dataclasses.replace(DEEP, n_layer=12)


def test_gpt2_xl_has_its_known_size() -> None:
    assert sum(GPT2_XL.unit_sizes()) == 1_557_611_200


def test_the_formula_counts_what_each_stage_shards() -> None:
    sizes = [zero_formula(100, strategy, 4) for strategy in ("ddp", "zero1", "zero2", "zero3")]
    assert sizes == [1600, 1000, 700, 400]


@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_training_peaks_near_the_formula(strategy: str) -> None:
    row = measure_strategy(SMALLER, 2, strategy)
    assert 0.9 < row.over_bare / row.expected < 1.4


def test_no_rank_builds_the_whole_model() -> None:
    whole = 4 * sum(DEEP.unit_sizes())
    peaks = [row.over_bare for row in measure_build(DEEP, ranks=4)]
    assert len(peaks) == 4
    assert all(whole / 5 < peak < whole / 2 for peak in peaks)
