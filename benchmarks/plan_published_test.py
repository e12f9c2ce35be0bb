"""The planner's predictions stay near published runs of dense models that it was not fitted to."""

import pytest
from plan_published import RUNS

# docs/plan.md says how far off it is for longer samples, and for a mixture.
HELD_OUT = [run for run in RUNS if not run.is_fitted() and run.seq_len == 8192]


@pytest.mark.parametrize("run", HELD_OUT)
def test_within_a_fifth(run):
    assert run.predicted() == pytest.approx(run.tokens_per_gpu_second, rel=0.2)
