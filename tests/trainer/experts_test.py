"""Mixtral and Qwen3-MoE, against transformers."""

import random

import peft
import pytest
import torch
from examples_and_losses import losses_of_sgd, mean_loss, with_new_adapter, write_examples
from safetensors import safe_open
from small_models import GROUPED, make, open_folder
from team_runs import FLAGS, layout, losses_in, write_data
from trainer_job import column, run_ranks, train

MIXTURE = {**GROUPED, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
FAMILIES = {
    "mixtral": {**MIXTURE, "model_type": "mixtral", "num_local_experts": 4, "sliding_window": 5},
    # Its experts do not divide by 4, and its second layer is dense.
    "qwen3_moe": {
        **MIXTURE,
        "model_type": "qwen3_moe",
        "num_experts": 6,
        "moe_intermediate_size": 12,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "use_qk_norm": True,
    },
}


def balance_of(model, batch):
    """transformers' loss for a padded micro-batch, and how often each layer chose each expert."""
    rows = [tokens[0, :-1] for tokens, _ in batch]
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    output = model(padded, attention_mask=padded != 0, output_router_logits=True)
    logits = torch.stack(output.router_logits)[:, padded.flatten() != 0]
    chosen = logits.topk(model.config.num_experts_per_tok).indices
    return output.aux_loss, torch.nn.functional.one_hot(chosen, logits.size(-1)).sum((1, 2))


def expect_balanced_sgd(metrics, model, steps, weight):
    """Each step is a list of micro-batches."""
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for line, batches in zip([each for each in metrics if "loss" in each], steps, strict=True):
        optimizer.zero_grad()
        targets = [sum((labels[0, 1:] >= 0).sum() for _, labels in batch) for batch in batches]
        balances, counts = zip(*(balance_of(model, batch) for batch in batches), strict=True)
        balance = sum(a * b for a, b in zip(balances, targets, strict=True)) / sum(targets)
        loss = mean_loss(model, [example for batch in batches for example in batch])
        (loss + weight * balance).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        figures = [line["loss"], line["router_loss"], line["grad_norm"]]
        assert figures == pytest.approx([loss.item(), balance.item(), norm.item()], rel=2e-5)
        load = sum(counts).double()
        assert line["expert_load"] == pytest.approx((load.sum(0) / load.sum()).tolist())
        assert line["expert_imbalance"] == pytest.approx((load.amax(1) / load.mean(1)).max().item())


def stored_names(folder):
    return {
        name
        for file in folder.glob("*.safetensors")
        for name in safe_open(file, "pt").offset_keys()
    }


@pytest.mark.parametrize("weight", [0, 0.5])
@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_uneven_and_empty_ranks_equal_transformers(tmp_path, family, ranks, weight):
    """With four, two ranks have no file. The others' first step has two padded batches and one."""
    more = {"norm_topk_prob": ranks == 2} if family == "qwen3_moe" else {}
    model = make(tmp_path / "base", FAMILIES[family] | more)
    a = write_examples(tmp_path / "a.bin", [12, 3, 16, 2, 9, 4])
    b = write_examples(tmp_path / "b.bin", [7, 5])
    flags = [*FLAGS, "--accumulate=2", "--shuffle=false", "--epochs=2", "--output=run"]
    flags += [] if weight else ["--router_loss=0"]
    metrics, _ = train(tmp_path, ranks, *flags, f"--expert_parallel={ranks}")
    steps = [[a[:2], a[2:4]], [a[4:], b]] if ranks == 1 else [[a[:2], a[2:4], b], [a[4:]]]
    expect_balanced_sgd(metrics, model, steps * 2, weight)
    saved = open_folder(tmp_path / "run/final")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=1e-5)
    assert stored_names(tmp_path / "run/final") == stored_names(tmp_path / "base")


@pytest.mark.parametrize(
    ("family", "ranks"), [(name, ranks) for name in FAMILIES for ranks in (1, 2, 4)]
)
def test_all_tokens_go_to_one_expert(tmp_path, family, ranks):
    """The folder has whole stacks, as transformers can also save them."""
    model = make(tmp_path / "unused", FAMILIES[family] | {"num_experts_per_tok": 1})
    for name, parameter in model.named_parameters():
        if "embed_tokens" in name:
            parameter.data[:, 0] = 9
        if name.endswith("mlp.gate.weight"):
            parameter.data[2, 0] = 2
    model.save_pretrained(tmp_path / "base", save_original_format=False)
    examples = write_data(tmp_path)
    flags = [*FLAGS, "--router_loss=0", f"--expert_parallel={ranks}", "--output=run"]
    metrics, _ = train(tmp_path, ranks, *flags)
    assert [load[2] for load in column(metrics, "expert_load")] == [1] * 3
    assert losses_in(metrics) == pytest.approx(losses_of_sgd(model, examples), rel=1e-5)
    saved = open_folder(tmp_path / "run/final")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("weight", [0, 0.5])
@pytest.mark.parametrize("family", FAMILIES)
def test_two_gpipe_stages_in_pipelines_of_two_micro_batches_and_one(tmp_path, family, weight):
    model = make(tmp_path / "base", FAMILIES[family])
    a = write_examples(tmp_path / "a.bin", [12, 3, 16, 2])
    b = write_examples(tmp_path / "b.bin", [7, 5])
    flags = [
        *FLAGS,
        "--shuffle=false",
        "--save=false",
        f"--router_loss={weight}",
        "--expert_parallel=2",
    ]
    metrics, _ = train(tmp_path, 4, *flags, "--pipeline_parallel=2", "--pipeline_schedule=gpipe")
    expect_balanced_sgd(metrics, model, [[a[:2], a[2:], b]] * 3, weight)


@pytest.mark.parametrize("seed", range(6))
def test_random_combinations(tmp_path, seed):
    dice = random.Random(seed)
    model = make(tmp_path / "base", list(FAMILIES.values())[seed % 2])
    a = write_examples(tmp_path / "a.bin", [12, 3])
    b = write_examples(tmp_path / "b.bin", [7, 16])
    context, tensor, stages = [(1, 2, 1), (2, 1, 1), (2, 2, 1), (1, 2, 2), (1, 1, 2), (1, 1, 1)][
        seed
    ]
    flags = (
        f"--fused={dice.random() < 0.5} --recompute={dice.random() < 0.5} --save=false "
        f"--offload={dice.choice(['none', 'cpu', 'nvme'])} --offload_dir=swap --shuffle=false "
        f"--strategy={dice.choice(['zero3', 'zero2', 'zero1'])} --pipeline_parallel={stages} "
        f"--pipeline_schedule=zero_bubble --expert_parallel={dice.choice([2, 4 // stages])}"
    ).split()
    metrics, _ = train(tmp_path, 4, *FLAGS, *layout(context, tensor), *flags)
    expect_balanced_sgd(metrics, model, [[a, b]] * 3, 0.5)


@pytest.mark.parametrize("family", FAMILIES)
def test_lora_on_a_base_in_bf16(tmp_path, family):
    base = make(tmp_path / "base", FAMILIES[family], torch.bfloat16)
    examples = write_data(tmp_path)
    model = with_new_adapter(base, tmp_path / "start", target_modules=["q_proj", "o_proj"], r=2)
    flags = [*FLAGS, "--router_loss=0", "--expert_parallel=2"]
    metrics, _ = train(tmp_path, 2, *flags, "--adapter=start", "--output=run")
    assert losses_in(metrics) == pytest.approx(losses_of_sgd(model, examples), rel=1e-5)
    metrics, _ = train(tmp_path, 2, *flags, "--lora_rank=2", "--output=fresh")
    base = open_folder(tmp_path / "base", torch.bfloat16).float()
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "fresh/final/adapter")
    assert losses_in(metrics)[-1] == pytest.approx(mean_loss(adapted, examples).item(), rel=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision(tmp_path, precision):
    model = make(tmp_path / "base", FAMILIES["mixtral"])
    examples = write_data(tmp_path)
    flags = [*FLAGS, "--router_loss=0", "--expert_parallel=2", f"--precision={precision}"]
    metrics, _ = train(tmp_path, 4, *flags, "--save=false")
    assert losses_in(metrics) == pytest.approx(losses_of_sgd(model, examples), rel=2e-2)


def test_a_fresh_model_resumes_on_other_expert_ranks(tmp_path):
    make(tmp_path / "base", FAMILIES["qwen3_moe"])
    write_data(tmp_path)
    fresh = "--model=base/config.json"
    flags = [*FLAGS, fresh, "--optimizer=adamw", "--lr=0.003", "--save_every=1"]
    whole, _ = train(tmp_path, 4, *flags, "--expert_parallel=4", "--output=run")
    for ranks, expert_ranks in [(2, 1), (4, 2), (3, 3)]:
        again = [fresh, "--resume=run/step-1", f"--output=on-{ranks}", "--sample_tokens=3"]
        rest, _ = train(tmp_path, ranks, *again, f"--expert_parallel={expert_ranks}")
        assert losses_in(rest) == pytest.approx(losses_in(whole)[1:], rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--expert_parallel=2", "--expert_parallel needs a model with experts"),
        ("--router_loss=1", "--router_loss needs a model with experts"),
        (
            "--model=base --expert_parallel=3",
            "must divide the number of ranks in a stage's replica (2)",
        ),
        ("--model=base --expert_parallel=2 --strategy=ddp", "contradicts --strategy=ddp"),
        ("--model=base --lora_rank=2 --lora_targets=w1", "experts and router stay frozen"),
    ],
)
def test_what_cannot_be(tmp_path, flags, message):
    make(tmp_path / "base", FAMILIES["mixtral"])
    for rank in run_ranks(
        tmp_path, [["--data=mock", "--seq_len=8", "--steps=1", *flags.split()]] * 2
    ):
        assert rank.status == 1
        assert message in rank.stderr
