"""One stage of a Llama under torch.distributed.pipelining's 1F1B, on the CPU and mock data."""

import argparse
import dataclasses
import json
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch_rank
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch_llama import Block, Shape


class Stage(nn.Module):
    def __init__(self, shape: Shape, index: int, stages: int) -> None:
        super().__init__()
        width, classes = shape.hidden_size, shape.vocab_size
        self.head_size = shape.head_size
        self.start = nn.Embedding(classes, width) if index == 0 else nn.Identity()
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.num_hidden_layers // stages))
        head = nn.Sequential(nn.RMSNorm(width, eps=1e-6), nn.Linear(width, classes, bias=False))
        self.end = head if index == stages - 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.start(x)
        exponents = torch.arange(0, self.head_size, 2) / self.head_size
        angles = torch.outer(torch.arange(x.size(1)).float(), 1e4**-exponents)
        cos, sin = angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        result: torch.Tensor = self.end(x)
        return result


def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["model", "metrics"]:
        parser.add_argument(f"--{name}", type=Path, required=True)
    for name in ["seq_len", "batch_size", "accumulate", "steps"]:
        parser.add_argument(f"--{name}", type=int, required=True)
    for name in ["lr", "weight_decay"]:
        parser.add_argument(f"--{name}", type=float, required=True)
    parser.add_argument("--clip", choices=["0"])
    flags = parser.parse_args()
    config = json.loads(flags.model.read_text())
    shape = Shape(*(config[field.name] for field in dataclasses.fields(Shape)))

    dist.init_process_group("gloo")
    rank, stages = dist.get_rank(), dist.get_world_size()
    module = Stage(shape, rank, stages)
    stage = PipelineStage(module, rank, stages, torch.device("cpu"))
    schedule = Schedule1F1B(stage, flags.accumulate, loss_fn=loss_of)
    optimizer = torch.optim.AdamW(
        module.parameters(), flags.lr, weight_decay=flags.weight_decay, fused=True
    )
    torch.manual_seed(1)
    metrics = []
    for _ in range(flags.steps):
        start = time.perf_counter()
        tokens = torch.randint(
            shape.vocab_size, (flags.accumulate * flags.batch_size, flags.seq_len + 1)
        )
        if rank == 0:
            schedule.step(tokens[:, :-1].contiguous())
        else:
            schedule.step(target=tokens[:, 1:], return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
        metrics.append({"step_s": time.perf_counter() - start})
    torch_rank.finish(metrics, flags.metrics)


if __name__ == "__main__":
    main()
