"""Packing, LoRA and export, against transformers and PEFT."""

import json
import random
import shutil

import peft
import pytest
import torch
from examples_and_losses import losses_of_sgd, mean_loss, with_new_adapter, write_examples
from safetensors.torch import load_file
from small_models import MODELS, make, open_folder
from trainer_job import SMALL_MODEL, column, run_ranks, train


@pytest.mark.parametrize("seed", range(2 * len(MODELS)))
def test_random_combinations_equal_transformers(tmp_path, seed):
    """Each step is a whole epoch, so that packing does not change what is in it."""
    dice = random.Random(seed)
    name = list(MODELS)[seed // 2]
    model = make(tmp_path / "base", name, dice.choice([torch.float32, torch.bfloat16]))
    ranks = dice.randint(1, 3)
    examples = write_examples(tmp_path / "a.bin", [dice.randint(2, 12) for _ in range(9)])
    examples += write_examples(tmp_path / "b.bin", [5, 7])
    flags = (
        "--model=base --data=a.bin,b.bin --val_data=a.bin,b.bin --deal=files --batch_size=2 "
        "--accumulate=9 --epochs=3 --optimizer=sgd --lr=0.05 --clip=1 --output=run "
        f"--pack={dice.random() < 0.7} --fused={dice.random() < 0.7} "
        f"--recompute={dice.random() < 0.5} --offload={dice.choice(['none', 'cpu', 'nvme'])} "
        f"--offload_dir=swap --strategy={dice.choice(['zero3', 'zero2', 'zero1', 'ddp'])}"
    ).split()
    if has_lora := seed % 2:
        targets = dice.choice(["all-linear", ["c_attn" if name == "gpt2" else "v_proj"]])
        targets = ["q_proj", "lm_head"] if name == "mistral" else targets
        settings = {"r": 2, "lora_alpha": 3, "use_rslora": dice.random() < 0.3}
        model = with_new_adapter(model, tmp_path / "start", target_modules=targets, **settings)
        flags += ["--adapter=start", f"--save_frozen={dice.random() < 0.5}"]
    metrics, _ = train(tmp_path, ranks, *flags)

    expected = losses_of_sgd(model, examples)
    assert column(metrics, "loss") + column(metrics, "val_loss") == pytest.approx(
        expected, rel=1e-5
    )
    if has_lora:
        reopened = peft.PeftModel.from_pretrained(model.unload(), tmp_path / "run/final/adapter")
    else:
        reopened = open_folder(tmp_path / "run/final")
    assert mean_loss(reopened, examples).item() == pytest.approx(expected[-1], rel=1e-5)


@pytest.mark.parametrize("name", ["gpt2", "mistral", "gemma2"])
def test_packed_rows_give_the_same_loss_in_bf16(tmp_path, name):
    model = make(tmp_path / "base", name)
    examples = write_examples(tmp_path / "a.bin", [3, 9, 5, 16, 4, 4, 11, 2])
    flags = ["--model=base", "--data=a.bin", "--epochs=3", "--lr=0.003", "--precision=bf16"]
    packed, plain = (train(tmp_path, 2, *flags, f"--pack={on}")[0] for on in [True, False])
    assert column(packed, "tokens") == column(plain, "tokens")
    assert column(packed, "loss") == pytest.approx(column(plain, "loss"), rel=5e-3)
    assert packed[0]["loss"] == pytest.approx(mean_loss(model, examples).item(), rel=5e-3)


def test_rows_are_full_and_a_resume_finds_its_place(tmp_path):
    (tmp_path / "long.json").write_text(json.dumps({**SMALL_MODEL, "n_positions": 2048}))
    dice = random.Random(1)
    write_examples(tmp_path / "a.bin", [dice.randint(30, 500) for _ in range(300)])
    flags = ["--model=long.json", "--data=a.bin", "--pack", "--batch_size=1", "--steps=3"]
    whole, output = train(tmp_path, 2, *flags, "--output=run", "--save_every=1")
    assert float(output.split("% padding")[0].split()[-1]) < 3
    rest, _ = train(tmp_path, 2, *flags, "--resume=run/step-1")
    assert column(rest, "loss") == column(whole[1:], "loss")
    (rank,) = run_ranks(tmp_path, [[*flags, "--resume=run/step-1", "--pack=false"]])
    assert "--pack" in rank.stderr


def test_short_examples_are_padded_only_to_the_longest(tmp_path):
    (tmp_path / "long.json").write_text(json.dumps({**SMALL_MODEL, "n_positions": 2048}))
    write_examples(tmp_path / "a.bin", [49] * 32)
    flags = ["--model=long.json", "--data=a.bin", "--batch_size=32"]
    short, long = (train(tmp_path, 1, *flags, f"--seq_len={n}")[0][0] for n in [48, 2048])
    assert long["peak_memory_bytes"] == pytest.approx(short["peak_memory_bytes"], rel=0.05)


def tensors_below(folder):
    return {k: v for file in folder.rglob("*.safetensors") for k, v in load_file(file).items()}


def test_a_lora_run_from_its_start_to_its_export(tmp_path):
    base = make(tmp_path / "base", "llama", torch.bfloat16)
    (tmp_path / "base/additional_chat_templates").mkdir()
    files = ["tokenizer.model.v3", "chat_template.jinja", "additional_chat_templates/tools.jinja"]
    for name in files:
        (tmp_path / "base" / name).write_text(name)
    examples = write_examples(tmp_path / "a.bin", [9, 5, 12, 7])
    flags = (
        "--model=base --data=a.bin --val_data=a.bin --lr=0.01 --steps=4 --save_every=2 "
        "--lora_rank=2 --lora_alpha=6 --lora_targets=q_proj,down_proj,lm_head "
        "--lora_modules_to_save=model.norm"
    )
    flags = flags.split()
    whole, _ = train(tmp_path, 2, *flags, "--output=whole")
    assert tensors_below(tmp_path / "whole/final")["lm_head.weight"].dtype == torch.bfloat16
    train(tmp_path, 2, *flags, "--output=run", "--save_frozen=false", "--steps=2")
    stored = tensors_below(tmp_path / "run/final")
    assert not [name for name in stored if name.startswith(("model.", "lm_head."))]

    def resume(*more):
        return train(tmp_path, 3, "--model=base", "--resume=run", "--output=run", *more)[0]

    (tuned,) = column(resume("--steps=4"), "val_loss")
    assert [tuned] == pytest.approx(column(whole, "val_loss"), rel=1e-5)
    config = peft.PeftConfig.from_pretrained(tmp_path / "run/final/adapter")
    assert (config.lora_alpha, config.base_model_name_or_path) == (6, str(tmp_path / "base"))
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "run/final/adapter")
    assert mean_loss(adapted, examples).item() == pytest.approx(tuned, rel=1e-5)
    for source in ["--model=base --adapter=run/final/adapter", "--model=whole/final"]:
        metrics, _ = train(tmp_path, 2, *source.split(), "--val_data=a.bin")
        assert column(metrics, "val_loss") == pytest.approx([tuned], rel=1e-5)

    for _ in range(2):
        resume("--export=export")
    early, _ = train(tmp_path, 1, "--model=base", "--resume=whole/step-2", "--export=early")
    assert [line["step"] for line in early] == [2]
    exported = open_folder(tmp_path / "export", torch.bfloat16).state_dict()
    merged = adapted.merge_and_unload().bfloat16().state_dict()
    torch.testing.assert_close(exported, merged, rtol=2**-7, atol=1e-6)
    assert tensors_below(tmp_path / "export").keys() == merged.keys()
    assert [(tmp_path / "export" / name).read_text() for name in files] == files

    shutil.copytree(tmp_path / "run/final/adapter", tmp_path / "dora")
    settings = json.loads((tmp_path / "dora/adapter_config.json").read_text())
    (tmp_path / "dora/adapter_config.json").write_text(json.dumps({**settings, "use_dora": True}))
    for given, message in [
        ("--model=base --export=export", "cannot --export to 'export': it exists already"),
        ("--model=base --export=new --tensorboard=new/a", "'new/a' would be in the way"),
        ("--model=tiny --lora_rank=2 --lora_modules_to_save=wte", "tied to its embedding"),
        ("--model=base --adapter=dora", "use_dora = true is not implemented"),
        ("--model=base --adapter=run/final/adapter --lora_rank=3", "has --lora_rank=2"),
        ("--model=base --lora_rank=2 --lora_targets=qproj", "'qproj' among LoRA's targets"),
        ("--model=base --lora_alpha=2", "--lora_alpha needs --lora_rank"),
        ("--model=run/final", "give its base as --model"),
        ("--model=export --resume=run", "did not start from the weights"),
        ("--model=whole/final --resume=whole --steps=5 --save_frozen=false", "none of the run's"),
    ]:
        for rank in run_ranks(tmp_path, [[*given.split(), "--val_data=a.bin"]] * 2):
            assert (rank.status, message in rank.stderr) == (1, True), rank.stderr
