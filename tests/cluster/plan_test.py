"""`lockstep plan`, against the trainer."""

import json
import math
import re
import shlex
from pathlib import Path

import pytest
from jobs import LOCKSTEP, TRAIN, run

AXES = ["pipeline", "context", "tensor"]
LLAMA_7B = {"model_type": "llama"}
SMALL = {
    "model_type": "llama",
    "vocab_size": 2000,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def plan(folder, config, flags, status=0):
    (folder / "my model.json").write_text(json.dumps(config))
    return run([LOCKSTEP, "plan", "--model=my model.json", *flags.split()], folder, status)


def flags_in(folder):
    lines = (folder / "recipe.flags").read_text().splitlines()[1:]
    return dict(line.removeprefix("--").split("=", 1) for line in lines)


def seconds_in(output):
    return [float(each) for each in re.findall(r"([\d.]+) s a step", output)]


@pytest.mark.parametrize(
    "given",
    [
        "--strategy=ddp --goal=lora",
        "--strategy=zero2 --replicas=2 --recompute=true",
        "--tensor_parallel=2 --context_parallel=2 --offload=cpu",
        "--pipeline_parallel=2 --pipeline_schedule=interleaved --offload=nvme",
        "--pipeline_parallel=2 --expert_parallel=2 --precision=bf16",
    ],
)
def test_the_trainer_takes_a_plan_around_what_was_given(tmp_path, given):
    config = SMALL | {"num_hidden_layers": 4}
    if "expert" in given:
        config |= {"model_type": "mixtral", "num_local_experts": 4}
    flags = "--gpus=4 --per_node=2 --memory=8GiB --precision=fp32 --offload_dir=swap"
    plan(tmp_path, config, f"{flags} --seq_len=16 --samples_per_step=8 {given}")
    recipe = (tmp_path / "recipe.flags").read_text().split()
    assert set(given.split()) - {"--goal=lora"} <= set(recipe)
    smoke = ["--flagfile=recipe.flags", "--data=mock", "--steps=1", "--metrics=metrics"]
    run([LOCKSTEP, "run", "--nproc=4", "--", TRAIN, *smoke, "--sample_tokens=0"], tmp_path)
    assert json.loads((tmp_path / "metrics").read_text())["tokens"] == 8 * 16


def test_less_memory_costs_time_and_never_changes_the_batch(tmp_path):
    times, chosen = [], set()
    for gib in [400, 150, 60, 30, 18, 10]:
        flags = f"--model=llama3-8b --gpus=16 --gpu=h100 --memory={gib}GiB --seq_len=4096"
        output = plan(tmp_path, SMALL, f"{flags} --samples_per_step=64 --host_memory=1TiB")
        times.append(seconds_in(output)[0])
        assert int(re.search(r"total +(\d+) MiB", output)[1]) <= 0.87 * gib * 1024
        recipe = flags_in(tmp_path)
        team = math.prod(int(recipe[f"{axis}_parallel"]) for axis in AXES)
        assert 16 // team * int(recipe["batch_size"]) * int(recipe["accumulate"]) == 64
        chosen |= recipe.items()
    assert times == sorted(times)
    assert {("offload", "none"), ("offload", "cpu"), ("recompute", "false")} <= chosen


@pytest.mark.parametrize(
    ("model", "gpus", "key_value_heads"),
    [("llama3-405b", 1024, 8), ("llama3-405b", 16384, 8), ("qwen3-235b-a22b", 256, 4)],
)
def test_the_largest_models_get_three_layouts_that_keep_the_rules(
    tmp_path, model, gpus, key_value_heads
):
    output = plan(tmp_path, SMALL, f"--model={model} --gpu=h100 --gpus={gpus} --seq_len=8192")
    assert len(seconds_in(output)) == 3
    assert "It breaks a rule" not in output
    assert "slower, mostly for" in output
    recipe = flags_in(tmp_path)
    assert recipe["model"] == model
    assert key_value_heads % int(recipe["tensor_parallel"]) == 0
    assert int(recipe["accumulate"]) >= int(recipe["pipeline_parallel"])


def test_a_slow_network_is_crossed_by_a_pipeline(tmp_path):
    flags = "--model=llama3-8b --gpu=h100 --gpus=16 --seq_len=4096 --network=1GiB"
    plan(tmp_path, SMALL, flags)
    assert int(flags_in(tmp_path)["pipeline_parallel"]) >= 2


@pytest.mark.parametrize(
    ("flags", "rule"),
    [
        ("--tensor_parallel=4", "should divide the key and value heads"),
        ("--tensor_parallel=2 --per_node=1", "should stay within a node"),
        ("--context_parallel=2", "should leave each rank 4,096 tokens"),
        ("--pipeline_parallel=4 --samples_per_step=2", "a micro-batch for each stage"),
        ("--tensor_parallel=4 --strategy=zero3 --gpus=8", "should be 1 or 2 under ZeRO-3"),
    ],
)
def test_a_users_layout_is_checked_against_the_rules(tmp_path, flags, rule):
    output = plan(tmp_path, SMALL, f"--gpu=h100 --gpus=4 {flags}")
    assert re.search(f"It breaks a rule: .*{rule}", output)


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("gemma2-9b", 9241.7),
        ("gemma2-27b", 27227.1),
        ("llama2-7b", 6738.4),
        ("llama2-13b", 13015.9),
        ("llama2-70b", 68976.6),
        ("llama3-1b", 1235.8),
        ("llama3-3b", 3212.7),
        ("llama3-8b", 8030.3),
        ("llama3-70b", 70553.7),
        ("llama3-405b", 405853.4),
        ("mistral-7b", 7248.0),
        ("mixtral-8x7b", 46702.8),
        ("mixtral-8x22b", 140620.6),
        ("qwen2.5-7b", 7615.6),
        ("qwen2.5-72b", 72706.2),
        ("qwen3-8b", 8190.7),
        ("qwen3-32b", 32762.1),
        ("qwen3-30b-a3b", 30532.1),
        ("qwen3-235b-a22b", 235093.6),
        ("smollm2-135m", 134.5),
    ],
)
def test_known_models_have_their_published_sizes(tmp_path, name, millions):
    output = plan(tmp_path, SMALL, f"--model={name} --gpus=1 --memory=100TiB")
    assert f"{millions}M parameters" in output


def test_a_folder_comes_before_a_known_model_of_its_name(tmp_path):
    (tmp_path / "llama3-8b").mkdir()
    (tmp_path / "llama3-8b/config.json").write_text(json.dumps(SMALL))
    assert "2.9M parameters" in plan(tmp_path, SMALL, "--model=llama3-8b --gpu=h100")
    assert flags_in(tmp_path)["model"] == str(tmp_path / "llama3-8b")


def test_the_printed_smoke_test_runs_and_the_count_is_the_trainers(tmp_path):
    output = plan(tmp_path, SMALL, "--cpu_ranks=2 --memory=2GiB --seq_len=32 --output=it's")
    smoke = next(line for line in output.splitlines() if "--data=mock" in line)
    words = [{"lockstep": LOCKSTEP, "train": TRAIN}.get(word, word) for word in shlex.split(smoke)]
    assert re.search(r"[\d.]+M parameters", output)[0] in run(words, tmp_path)
    assert re.search(r"--strategy=\w+ +only speed", output)
    assert re.search(r"--precision=fp32 +convergence", output)


def test_when_nothing_fits_each_remedy_does(tmp_path):
    flags = "--gpus=1 --gpu=RTX4090 --seq_len=2048 --goal=sft"
    output = plan(tmp_path, LLAMA_7B, flags, 1)
    assert "6738.4M parameters" in output
    assert not (tmp_path / "recipe.flags").exists()
    remedies = re.findall(r"^  (--[^,\n]+)", output, re.MULTILINE)
    assert {remedy.split("=")[0] for remedy in remedies} >= {
        "--memory",
        "--gpus",
        "--offload_dir",
        "--goal",
    }
    for remedy in remedies:
        plan(tmp_path, LLAMA_7B, f"{flags} {remedy}")


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--gpus=2", 2, "give --gpu or --memory"),
        ("--gpu=abacus", 2, "one of a10"),
        ("--memory=80", 2, "a size such as 80GiB"),
        ("--gpus=12 --gpu=h100", 2, "do not fill nodes of 8"),
        ("--gpu=h100 --seq_len=9999", 2, "2048 positions"),
        ("--gpu=h100 --gpus=8 --tensor_parallel=3", 2, "must divide the ranks"),
        ("--gpu=h100 --gpus=8 --tensor_parallel=8", 2, "must divide the heads"),
        ("--gpu=h100 --gpus=8 --expert_parallel=2 --strategy=zero3", 2, "as many experts"),
        ("--gpu=a100 --precision=fp8", 2, "has no FP8"),
        ("--gpu=h100 --model=gpt5", 1, "unknown model 'gpt5'"),
        ("--gpu=h100 --output=notes", 1, "is not an earlier plan"),
    ],
)
def test_bad_input(tmp_path, flags, status, message):
    Path(tmp_path, "notes").write_text("mine")
    assert message in plan(tmp_path, SMALL, flags, status)
    assert Path(tmp_path, "notes").read_text() == "mine"


def test_an_edited_recipe_is_kept(tmp_path):
    recipe = tmp_path / "recipe.flags"
    plan(tmp_path, SMALL, "--gpu=h100")
    plan(tmp_path, SMALL, "--gpu=h100 --goal=sft")
    edited = recipe.read_text().replace("--lr=2e-5", "--lr=1e-5")
    recipe.write_text(edited)
    assert "has been edited" in plan(tmp_path, SMALL, "--gpu=h100", 1)
    assert recipe.read_text() == edited


def test_what_is_passed_over_for_its_memory_does_not_fit(tmp_path):
    llama_8b = {**LLAMA_7B, "vocab_size": 128256, "intermediate_size": 14336}
    llama_8b |= {"num_key_value_heads": 8, "max_position_embeddings": 8192}
    reasons = []
    for gpus in [1, 2, 4, 8, 16]:
        for seq_len in [1024, 8192]:
            output = plan(
                tmp_path, llama_8b, f"--gpu=h100 --gpus={gpus} --goal=sft --seq_len={seq_len}"
            )
            reasons += re.findall(r"would need ([\d.]+) GiB", output)
    assert reasons
    assert min(map(float, reasons)) >= 68.7
