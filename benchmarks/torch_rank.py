"""How a rank of a PyTorch peer ends."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist


def finish(metrics: Sequence[dict[str, float]], path: Path) -> NoReturn:
    """Collective. Writes rank 0's metrics as the trainer does, and ends the process."""
    if dist.get_rank() == 0:
        path.write_text("".join(json.dumps(line) + "\n" for line in metrics))
    dist.destroy_process_group()
    # A mesh keeps Gloo's threads alive, and one that frees a tensor while Python shuts down aborts
    # the process (pytorch/pytorch#190489).
    os._exit(0)
