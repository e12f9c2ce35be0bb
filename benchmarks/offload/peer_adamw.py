"""Usage: peer_adamw.py pytorch|deepspeed ELEMENTS. Prints the median seconds of a step."""

import statistics
import sys
import time

import torch

TENSOR_ELEMENTS = 1 << 22


def main() -> None:
    peer, elements = sys.argv[1], int(sys.argv[2])
    weights = [
        torch.rand(TENSOR_ELEMENTS, requires_grad=True) for _ in range(elements // TENSOR_ELEMENTS)
    ]
    for weight in weights:
        weight.grad = 2 * weight.detach()
    if peer == "pytorch":
        optimizer = torch.optim.AdamW(weights, fused=True)
    else:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        optimizer = DeepSpeedCPUAdam(weights, weight_decay=0.01)
    times = []
    for _ in range(6):
        start = time.perf_counter()
        optimizer.step()
        times.append(time.perf_counter() - start)
    print(statistics.median(times[1:]))


if __name__ == "__main__":
    main()
