"""A mixture of experts, beside plain sharding and transformers. This is a group of targets.py."""

import argparse
import sys
from collections.abc import Iterator

import slow_link
from hiding import bytes_a_step
from measure import Job
from rows import Row, run_engine
from teams import faster, flags_for, take_turns, trainer

MIXTRAL = {
    "model_type": "mixtral",
    "vocab_size": 256,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "num_local_experts": 16,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.0,
}
PEER = "transformers under FSDP2"


def experts(_: argparse.Namespace) -> Iterator[Row]:
    with flags_for(MIXTRAL) as flags:
        flags.append("--seq_len=512")
        peer = [sys.executable, "-B", "benchmarks/torch_train.py", "transformers", "cpu", *flags]
        jobs = {
            "spread": trainer(2, *flags, "--expert_parallel=2"),
            "ZeRO-3": trainer(2, *flags),
            PEER: Job(peer, 2, threads=1, device="cpu"),
        }
        times = take_turns(jobs, steps=3)
        with slow_link.linked_hosts() as hosts:
            spread, gathered = (
                bytes_a_step(jobs[name], hosts, steps=2) / 2**20 for name in ["spread", "ZeRO-3"]
            )
    yield faster("Expert parallel", times, "spread", PEER, 2)
    yield faster("", times, "spread", "ZeRO-3", None)
    figures = f"{spread:,.0f} MiB, ZeRO-3 {gathered:,.0f} MiB"
    yield Row("Sent by a rank in a step", figures, [spread / gathered], "its traffic", most=0.1)
    counts = run_engine("experts")
    for kind in ["collectives", "operators"]:
        few, many = (counts[f"{kind} {count}"][0] for count in (16, 160))
        figures = f"{many:.0f}, with 16 experts {few:.0f}"
        yield Row(f"A layer of 160 experts: {kind}", figures, [many / few], "as many", most=1)
