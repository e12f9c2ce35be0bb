"""An FP8 layer, gathered from two ranks, against torchao's."""

import os
import subprocess
import sys

import pytest
import torch

if "LOCKSTEP_TEST_PACKAGES" not in os.environ:
    pytest.skip(".ci/run installs torchao", allow_module_level=True)
sys.path.append(os.environ["LOCKSTEP_TEST_PACKAGES"])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_output_and_gradients(tmp_path, recipe, dtype):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    command = [os.path.abspath(os.environ["DUMP_LAYER"]), recipe, dtype, tmp_path / "dump"]
    subprocess.run(
        [os.environ["LOCKSTEP"], "run", "--nproc=2", "--", *command], check=True, timeout=120
    )
    weight, given, gradient, *ours = torch.load(tmp_path / "dump", weights_only=False)

    def results_of(layer):
        x = given.clone().requires_grad_()
        layer.weight.grad = None
        output = layer(x)
        output.backward(gradient)
        return output, x.grad, layer.weight.grad

    plain = torch.nn.Linear(96, 80, bias=False, dtype=given.dtype)
    plain.weight.data.copy_(weight)
    exact = results_of(plain)
    config = Float8LinearConfig.from_recipe_name(recipe)
    theirs = results_of(convert_to_float8_training(plain, config=config))
    # Per row, libtorch's product gives bf16.
    rounding = 1e-6 if (recipe, dtype) == ("tensorwise", "float32") else 2**-8
    for own, expected, unrounded in zip(ours, theirs, exact, strict=True):
        error = (own.float() - expected.float()).norm() / expected.float().norm()
        print(recipe, dtype, error.item())
        assert error < rounding
        assert (own.float() - unrounded.float()).norm() > 0.01 * unrounded.float().norm()
