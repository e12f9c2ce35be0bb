"""One rank of a PyTorch peer. It takes the trainer's flags and writes its metrics, on mock data."""

import argparse
import dataclasses
import json
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch_gpt2 import Gpt2, Shape

# From a batch of tokens to its loss.
Step = Callable[[torch.Tensor], torch.Tensor]


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["fsdp2", "ddp", "floor", "deepspeed"])
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    for name in ["model", "metrics"]:
        parser.add_argument(f"--{name}", type=Path, required=True)
    for name in ["seq_len", "batch_size", "steps"]:
        parser.add_argument(f"--{name}", type=int, required=True)
    for name in ["lr", "weight_decay", "clip"]:
        parser.add_argument(f"--{name}", type=float, required=True)
    return parser.parse_args()


def parallelize(model: Gpt2, engine: str, device: torch.device, bf16: bool) -> nn.Module:
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if engine == "fsdp2":
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        # Gradients are reduced in fp32 either way.
        policy = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, reduce_dtype=torch.float32)
        for unit in [*model.h, model]:
            fully_shard(unit, mesh=mesh, mp_policy=policy)
    return model


def make_optimizer(model: nn.Module, lr: float, weight_decay: float) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, lr, fused=True)


def forward(model: nn.Module, tokens: torch.Tensor, autocast: bool) -> torch.Tensor:
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
        logits = model(tokens[:, :-1])
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def torch_step(model: Gpt2, flags: argparse.Namespace, device: torch.device) -> Step:
    bf16 = flags.precision == "bf16"
    wrapped = parallelize(model, flags.engine, device, bf16)
    optimizer = make_optimizer(wrapped, flags.lr, flags.weight_decay)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = forward(wrapped, tokens, autocast=bf16 and flags.engine != "fsdp2")
        torch.autograd.backward(loss)
        if flags.engine != "floor":
            if flags.clip > 0:
                nn.utils.clip_grad_norm_(wrapped.parameters(), flags.clip)
            optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def deepspeed_step(model: Gpt2, flags: argparse.Namespace) -> Step:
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
        loss = forward(engine, tokens, autocast=False)
        engine.backward(loss)
        engine.step()
        return loss.detach()

    return step


def train(flags: argparse.Namespace, device: torch.device) -> list[dict[str, float]]:
    config = json.loads(flags.model.read_text())
    shape = Shape(**{field.name: config[field.name] for field in dataclasses.fields(Shape)})
    torch.manual_seed(0)
    model = Gpt2(shape).to(device)
    is_deepspeed = flags.engine == "deepspeed"
    run_step = deepspeed_step(model, flags) if is_deepspeed else torch_step(model, flags, device)
    torch.manual_seed(1 + dist.get_rank())

    metrics = []
    for step in range(1, flags.steps + 1):
        start = time.perf_counter()
        tokens = torch.randint(shape.vocab_size, (flags.batch_size, flags.seq_len + 1))
        loss_sum = run_step(tokens.to(device))
        # As in the trainer, a step ends when the slowest rank has reported its loss.
        dist.all_reduce(loss_sum)
        loss = loss_sum.item() / dist.get_world_size()
        metrics.append({"step": step, "loss": loss, "step_s": time.perf_counter() - start})
    return metrics


def main() -> None:
    flags = parse_flags()
    device = torch.device("cpu")
    if flags.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    metrics = train(flags, device)
    if dist.get_rank() == 0:
        flags.metrics.write_text("".join(json.dumps(line) + "\n" for line in metrics))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
