"""`lockstep plan`, against the trainer."""

import json
import re
import shlex
from pathlib import Path

import pytest
from jobs import LOCKSTEP, TRAIN, run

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


def test_less_memory_leads_through_every_kind_of_recipe_and_the_trainer_takes_each(tmp_path):
    tried = []
    for goal in ["sft", "lora"]:
        for devices, base in [("--cpu_ranks=4", 160), ("--gpus=4", 2048)]:
            for spare in [400, 120, 80, 60, 45, 30, 20, 14, 10, 6]:
                memory = (base + spare) / 0.87
                flags = f"{devices} --per_node=2 --memory={memory}MiB --goal={goal}"
                flags += " --seq_len=64 --samples_per_step=8"
                flags += " --offload_dir=swap" + " --host_memory=1MiB" * (goal == "lora")
                (tmp_path / "my model.json").write_text(json.dumps(SMALL))
                script = '"$@" || test $? = 1'
                output = run(
                    [
                        "sh",
                        "-c",
                        script,
                        "sh",
                        LOCKSTEP,
                        "plan",
                        "--model=my model.json",
                        *flags.split(),
                    ],
                    tmp_path,
                )
                if "Nothing fits" in output:
                    continue
                chosen = flags_in(tmp_path)
                assert 4 * int(chosen["batch_size"]) * int(chosen["accumulate"]) == 8
                kind = {
                    (name, chosen.get(name))
                    for name in [
                        "strategy",
                        "replicas",
                        "recompute",
                        "offload",
                        "precision",
                        "lora_rank",
                    ]
                }
                if kind not in tried:
                    smoke = ["--flagfile=recipe.flags", "--data=mock", "--steps=2"]
                    run([LOCKSTEP, "run", "--nproc=4", "--", TRAIN, *smoke], tmp_path)
                    tried.append(kind)
    wanted = {("strategy", name) for name in ["ddp", "zero2", "zero3"]}
    assert set().union(*tried) >= wanted | {
        ("replicas", "2"),
        ("recompute", "true"),
        ("offload", "cpu"),
        ("offload", "nvme"),
    }


def test_the_printed_smoke_test_runs_and_the_count_is_the_trainers(tmp_path):
    output = plan(tmp_path, SMALL, "--cpu_ranks=2 --memory=2GiB --seq_len=32 --output=it's")
    smoke = next(line for line in output.splitlines() if "--data=mock" in line)
    words = [{"lockstep": LOCKSTEP, "train": TRAIN}.get(word, word) for word in shlex.split(smoke)]
    assert re.search(r"[\d.]+M parameters", output)[0] in run(words, tmp_path)
    assert re.search(r"--strategy=ddp +only speed", output)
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
            reasons += re.findall(r"(?:would need|without it,) ([\d.]+) GiB", output)
    assert len(reasons) >= 10
    assert min(map(float, reasons)) >= 68.7
