"""One rank of transformers under FSDP2, with PEFT or without, on the trainer's examples."""

import argparse
import resource
import time
from pathlib import Path

import numpy as np
import peft
import torch
import torch.distributed as dist
import torch_rank
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

NO_TARGET = -100


def read_examples(path: Path) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each one's tokens and labels."""
    tokens = torch.tensor(np.fromfile(path, np.uint16).astype(np.int64))
    labels = tokens.where(torch.tensor(np.fromfile(path.with_suffix(".mask"), bool)), NO_TARGET)
    (count,) = np.fromfile(path.with_suffix(".idx"), np.int64, 1, offset=18)
    lengths = np.fromfile(path.with_suffix(".idx"), np.int32, count, offset=34).tolist()
    return list(zip(tokens.split(lengths), labels.split(lengths), strict=True))


def build(folder: Path, lora_rank: int) -> torch.nn.Module:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    blocks = list(model.model.layers)
    if lora_rank:
        config = peft.LoraConfig(r=lora_rank, lora_alpha=lora_rank, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    for unit in [*blocks, model]:
        fully_shard(unit)
    return model


def train(flags: argparse.Namespace) -> list[dict[str, float]]:
    model = build(flags.model, flags.lora_rank)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, flags.lr, weight_decay=0, fused=True)
    mine = read_examples(flags.data)[dist.get_rank() :: dist.get_world_size()]
    metrics = []
    for step in range(flags.steps):
        start = time.perf_counter()
        rows, answers = zip(*mine[step * flags.batch_size :][: flags.batch_size], strict=True)
        # Attention is causal, so padding at the end needs no mask.
        tokens = pad_sequence(list(rows), batch_first=True)
        labels = pad_sequence(list(answers), batch_first=True, padding_value=NO_TARGET)
        model(tokens, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        optimizer.zero_grad()
        targets = labels.ne(NO_TARGET).sum()
        peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)
        dist.all_reduce(targets)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        seconds = time.perf_counter() - start
        metrics.append({"step_s": seconds, "tokens": int(targets), "peak_memory_bytes": int(peak)})
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["model", "data", "metrics"]:
        parser.add_argument(f"--{name}", type=Path, required=True)
    for name in ["batch_size", "steps", "lora_rank"]:
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    flags = parser.parse_args()
    dist.init_process_group("gloo")
    torch_rank.finish(train(flags), flags.metrics)


if __name__ == "__main__":
    main()
