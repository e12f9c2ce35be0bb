"""One rank of train_with_lockstep.cc's counterpart: transformers' GPT-2 under PyTorch's FSDP2.

It reads the same FOLDER, and the inputs that were written there. Rank 0 writes FOLDER/CASE.fsdp2.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import GPT2Config, GPT2LMHeadModel


def train(folder: Path, setting: dict[str, Any], output: Path) -> None:
    batches, initial = torch.load(folder / "inputs", weights_only=False)
    model = GPT2LMHeadModel(GPT2Config.from_json_file(folder / "config.json"))
    model.load_state_dict({**initial, "lm_head.weight": initial["transformer.wte.weight"]})
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(
        getattr(torch, setting["param_dtype"]), getattr(torch, setting["reduce_dtype"])
    )
    for unit in [*model.transformer.h, model]:
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    optimizer = getattr(torch.optim, setting["optimizer"])(model.parameters(), **setting["options"])

    losses = []
    for tokens in batches[:, dist.get_rank()]:
        logits = model(tokens[:, :-1], use_cache=False).logits.float()
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    losses_by_rank = torch.empty(dist.get_world_size(), len(losses))
    dist.all_gather(list(losses_by_rank), torch.stack(losses))
    weights = {name: shard.detach().full_tensor() for name, shard in model.named_parameters()}
    if dist.get_rank() == 0:
        torch.save((losses_by_rank, weights), output)


def main(folder: Path) -> None:
    dist.init_process_group("gloo")
    for case, setting in json.loads((folder / "plan.json").read_text())["cases"].items():
        train(folder, setting, folder / f"{case}.fsdp2")
    dist.destroy_process_group()
    # A Gloo thread that frees a tensor while Python shuts down would abort the process.
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
