"""What the trainer asks of a GPU, by the stand-in's counts."""

import json

import pytest
from trainer_job import column, train, write_text

LLAMA = {
    "model_type": "llama",
    "vocab_size": 259,
    "max_position_embeddings": 8,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


def steady_step(folder, layers, *flags):
    """A rank's counts in one step, as the difference between two runs. Also its parameters."""
    (folder / "llama.json").write_text(json.dumps({**LLAMA, "num_hidden_layers": layers}))
    totals = []
    for steps in (2, 4):
        counts = folder / f"counts{steps}"
        counts.unlink(missing_ok=True)
        work = ["--model=llama.json", "--data=mock", "--batch_size=1", "--precision=bf16"]
        train(folder, 2, *work, f"--steps={steps}", *flags, env={"STAND_IN_COUNTS": str(counts)})
        totals.append([json.loads(line) for line in counts.read_text().splitlines()])
    shorter, longer = totals
    assert len(shorter) == len(longer) == 2
    return {
        name: (sum(rank[name] for rank in longer) - sum(rank[name] for rank in shorter)) / 4
        for name in shorter[0]
    }


def shard_parameters(layers):
    return (259 * 128 + 128 + layers * (2 * 128 * (128 + 64) + 3 * 128 * 256 + 2 * 128)) / 2


@pytest.mark.parametrize("flags", ["--accumulate=2", "--precision=fp16 --recompute"])
def test_a_steady_step_waits_only_for_the_step_before(tmp_path, flags):
    step = steady_step(tmp_path, 2, *flags.split())
    assert (step["drains"], step["host_waits"]) == (0, 1)


def test_a_block_launches_few_operators(tmp_path):
    def per_block(*flags):
        shallow, deep = (steady_step(tmp_path, layers, *flags)["launches"] for layers in (3, 7))
        return (deep - shallow) / 4

    fused, plain = per_block(), per_block("--fused=false")
    print(f"launches per block: {fused}, and {plain} with --fused=false")
    assert fused <= 60 < plain


@pytest.mark.parametrize("tier", ["--offload=cpu", "--offload=nvme --offload_dir=swap"])
@pytest.mark.parametrize("batches", [1, 4])
def test_offloading_moves_eight_bytes_per_parameter_and_micro_batch(tmp_path, tier, batches):
    step = steady_step(tmp_path, 12, *tier.split(), f"--accumulate={batches}")
    per_parameter = step["bus_bytes"] / shard_parameters(12)
    print(f"{tier}, {batches}: {per_parameter:.2f} bytes per parameter, {step['host_waits']} waits")
    assert 4 * batches < per_parameter <= 8 * batches


@pytest.mark.parametrize("model", ["config.json", "llama.json"])
def test_the_gpus_run_is_the_cpus(tmp_path, model):
    (tmp_path / "llama.json").write_text(json.dumps({**LLAMA, "num_hidden_layers": 2}))
    write_text(tmp_path / "a", 30)
    write_text(tmp_path / "b", 90)
    flags = f"--model={model} --data=a,b --deal=files --val_data=a --seq_len=8 --batch_size=2"
    flags = [*flags.split(), "--eval_every=4", "--epochs=2"]
    on_gpu, output = train(tmp_path, 2, *flags)
    assert "on CUDA" in output
    on_cpu, output = train(tmp_path, 2, *flags, "--fused=false", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "on CPU" in output
    for name in ["step", "active_ranks", "loss", "grad_norm", "val_loss"]:
        assert column(on_gpu, name) == pytest.approx(column(on_cpu, name), rel=1e-4), name
