"""Examples with some targets, and what transformers and PEFT make of them."""

import random
import struct

import numpy as np
import peft
import torch


def write_examples(path, lengths):
    """Returns each one's tokens, and its labels as transformers wants them."""
    dice = random.Random(path.name)
    tokens = [[dice.randrange(1, 256) for _ in range(length)] for length in lengths]
    masks = [[dice.random() < 0.6 for _ in range(length - 1)] + [True] for length in lengths]
    np.concatenate(tokens).astype(np.uint16).tofile(path)
    np.concatenate(masks).tofile(path.with_suffix(".mask"))
    count = len(lengths)
    index = b"MMIDIDX\0\0" + struct.pack(f"<QBQQ{count}i", 1, 8, count, count + 1, *lengths)
    offsets = 2 * np.cumsum([0, *lengths[:-1]])
    path.with_suffix(".idx").write_bytes(index + offsets.tobytes() + np.arange(count + 1).tobytes())
    return [
        (torch.tensor([row]), torch.tensor([row]).where(torch.tensor([mask]), -100))
        for row, mask in zip(tokens, masks, strict=True)
    ]


def mean_loss(model, examples):
    logits = torch.cat([model(tokens).logits[0, :-1] for tokens, _ in examples])
    targets = torch.cat([labels[0, 1:] for _, labels in examples])
    return torch.nn.functional.cross_entropy(logits.float(), targets)


def with_new_adapter(model, folder, **settings):
    config = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", **settings)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(folder)
    return adapted


def losses_of_sgd(model, examples, steps=None):
    """Of each step's examples, by default three times all, and then of all."""
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    losses = []
    for taken in steps or [examples] * 3:
        optimizer.zero_grad()
        losses.append(mean_loss(model, taken))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    return [loss.item() for loss in [*losses, mean_loss(model, examples)]]
