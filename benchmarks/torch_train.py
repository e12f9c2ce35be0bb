"""One rank of a PyTorch peer. It takes the trainer's flags and writes its metrics, on mock data."""

import argparse
import dataclasses
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch_gpt2
import torch_llama
import torch_rank
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

# From a batch of tokens to its loss.
Step = Callable[[torch.Tensor], torch.Tensor]
ON_FSDP2 = ["fsdp2", "compiled", "transformers"]


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=[*ON_FSDP2, "ddp", "tensor", "alone", "deepspeed"])
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    for name in ["model", "metrics"]:
        parser.add_argument(f"--{name}", type=Path, required=True)
    for name in ["seq_len", "batch_size", "steps"]:
        parser.add_argument(f"--{name}", type=int, required=True)
    for name in ["lr", "weight_decay", "clip"]:
        parser.add_argument(f"--{name}", type=float, required=True)
    return parser.parse_args()


class Transformers(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        super().__init__()
        self.causal: Any = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**config, use_cache=False)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.causal(tokens).logits
        return logits


def build(config: dict[str, Any], engine: str) -> tuple[nn.Module, nn.ModuleList]:
    """Returns a model from tokens to logits, and its blocks."""
    if engine == "transformers":
        theirs = Transformers(config)
        return theirs, theirs.causal.model.layers
    is_llama = config["model_type"] == "llama"
    fields = dataclasses.fields(torch_llama.Shape if is_llama else torch_gpt2.Shape)
    sizes = [config[field.name] for field in fields]
    model = (
        torch_llama.Llama(torch_llama.Shape(*sizes))
        if is_llama
        else torch_gpt2.Gpt2(torch_gpt2.Shape(*sizes))
    )
    return model, model.h


def parallelize(
    model: nn.Module, blocks: nn.ModuleList, engine: str, device: torch.device, bf16: bool
) -> nn.Module:
    # As torchtitan does: each block, before it is sharded, and the loss.
    if engine == "compiled":
        for block in blocks:
            block.compile(fullgraph=True)
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if engine == "tensor":
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        columns = dict.fromkeys(["query", "key", "value", "gate", "up"], ColwiseParallel())
        for block in blocks:
            parallelize_module(
                block, mesh, {**columns, "out": RowwiseParallel(), "down": RowwiseParallel()}
            )
    if engine in ON_FSDP2:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        # Gradients are reduced in fp32 either way.
        policy = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, reduce_dtype=torch.float32)
        for unit in [*blocks, model]:
            fully_shard(unit, mesh=mesh, mp_policy=policy)
    return model


def make_optimizer(model: nn.Module, lr: float, weight_decay: float) -> torch.optim.Optimizer:
    # The fused step takes no mixture of cut and whole tensors.
    kinds: dict[tuple[bool, type], list[torch.Tensor]] = {}
    for parameter in model.parameters():
        kinds.setdefault((parameter.dim() >= 2, type(parameter)), []).append(parameter)
    groups = [
        {"params": members, "weight_decay": weight_decay if is_matrix else 0}
        for (is_matrix, _), members in kinds.items()
    ]
    return torch.optim.AdamW(groups, lr, fused=True)


def mean_loss(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def torch_step(
    model: nn.Module, blocks: nn.ModuleList, flags: argparse.Namespace, device: torch.device
) -> Step:
    bf16 = flags.precision == "bf16"
    wrapped = parallelize(model, blocks, flags.engine, device, bf16)
    optimizer = make_optimizer(wrapped, flags.lr, flags.weight_decay)
    loss_of = torch.compile(mean_loss) if flags.engine == "compiled" else mean_loss

    def step(tokens: torch.Tensor) -> torch.Tensor:
        autocast = bf16 and flags.engine not in ON_FSDP2
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss = loss_of(wrapped(tokens[:, :-1]), tokens)
        torch.autograd.backward(loss)
        if flags.engine != "alone":
            if flags.clip > 0:
                nn.utils.clip_grad_norm_(wrapped.parameters(), flags.clip)
            optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def deepspeed_step(model: nn.Module, flags: argparse.Namespace) -> Step:
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": flags.batch_size,
        "zero_optimization": {"stage": 3},
        "gradient_clipping": flags.clip,
        "bf16": {"enabled": flags.precision == "bf16"},
    }
    optimizer = make_optimizer(model, flags.lr, flags.weight_decay)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = mean_loss(engine(tokens[:, :-1]), tokens)
        engine.backward(loss)
        engine.step()
        return loss.detach()

    return step


def mark(device: torch.device) -> float | torch.cuda.Event:
    """The time at which the device gets through its work so far."""
    if device.type == "cpu":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def seconds_between(start: Any, end: Any) -> float:
    return float(end - start if isinstance(start, float) else start.elapsed_time(end) / 1e3)


def train(flags: argparse.Namespace, device: torch.device) -> list[dict[str, float]]:
    config = json.loads(flags.model.read_text())
    torch.manual_seed(0)
    with device:
        model, blocks = build(config, flags.engine)
    if flags.engine == "deepspeed":
        run_step = deepspeed_step(model, flags)
    else:
        run_step = torch_step(model, blocks, flags, device)
    torch.manual_seed(1 + (0 if flags.engine == "tensor" else dist.get_rank()))

    # As in the trainer, a step ends when the slowest rank has reported its loss, and the host does
    # not wait for a GPU to get that far.
    marks, losses = [mark(device)], []
    for _ in range(flags.steps):
        shape = (flags.batch_size, flags.seq_len + 1)
        losses.append(run_step(torch.randint(config["vocab_size"], shape, device=device)))
        dist.all_reduce(losses[-1])
        marks.append(mark(device))
    means = (torch.stack(losses) / dist.get_world_size()).tolist()
    return [
        {"step": i + 1, "loss": loss, "step_s": seconds_between(marks[i], marks[i + 1])}
        for i, loss in enumerate(means)
    ]


def main() -> None:
    flags = parse_flags()
    device = torch.device("cpu")
    if flags.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    torch_rank.finish(train(flags, device), flags.metrics)


if __name__ == "__main__":
    main()
