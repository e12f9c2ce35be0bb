"""Compares the trainer's step time and memory with PyTorch's, on the same model and mock data.

The peers are FSDP2, DDP and `alone`: PyTorch's forward and backward, with no optimizer and no
exchange of gradients. `floor` is the same in Lockstep, for GPT-2 on a CPU. `compiled` is FSDP2 with
torch.compile, `transformers` is that library's Llama under FSDP2, and `deepspeed` is ZeRO-3. `gloo`
and `unfused` are Lockstep, on Gloo and with plain operators. The defaults are GPT-2 124M in fp32
with AdamW.
"""

import argparse
import dataclasses
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from measure import Job, JobError

OURS = "lockstep"
PEERS = ["fsdp2", "ddp", "alone"]
SMALL = ["--layers=6", "--width=384", "--vocab=256", "--batch_size=2"]
OUR_VARIANTS = {"gloo": "--transport=gloo", "unfused": "--fused=false"}
HEAD_WIDTH = 64
LLAMA_FIELDS = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
]
LLAMAS = {
    "tiny": (256, 64, 128, 1, 2, 1),
    "narrow": (128256, 128, 512, 2, 2, 2),
    "smollm2": (49152, 576, 1536, 30, 9, 3),
    "1b": (128256, 2048, 8192, 16, 32, 8),
}


@dataclasses.dataclass
class Result:
    # One per round.
    peak_bytes: list[int] = dataclasses.field(default_factory=list)
    step_seconds: list[float] = dataclasses.field(default_factory=list)

    def mebibytes(self) -> float:
        """Zero if the memory was not measured."""
        return statistics.median(self.peak_bytes or [0]) / 2**20


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_flags(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    for name, default, meaning in [
        ("layers", 12, "Transformer blocks"),
        ("width", 768, f"a multiple of {HEAD_WIDTH}"),
        ("vocab", 50257, "vocabulary size"),
        ("batch_size", 1, "samples per rank"),
        ("seq_len", 128, "tokens per sample"),
        ("ranks", 2, "processes"),
        ("threads", 1, "per rank"),
        ("steps", 5, "timed steps per run"),
        ("rounds", 3, "timed runs per engine"),
    ]:
        parser.add_argument(f"--{name}", type=positive, default=default, help=meaning)
    parser.add_argument("--llama", choices=LLAMAS, help="in place of GPT-2 and its three sizes")
    parser.add_argument(
        "--fused", action="store_true", help="without it, the ratios are of engines alone"
    )
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="cuda takes a GPU per rank"
    )
    parser.add_argument(
        "--precision", choices=["fp32", "bf16"], default="fp32", help="of parameters in compute"
    )
    parser.add_argument("--clip", type=float, default=0, help="gradient norm limit; 0 is off")
    parser.add_argument(
        "--peers",
        nargs="+",
        choices=[*PEERS, *OUR_VARIANTS, "floor", "compiled", "transformers", "deepspeed"],
        default=PEERS,
        help="which to run",
    )
    parser.add_argument("--deepspeed", default=sys.executable, help="a Python that has DeepSpeed")
    parser.add_argument("--memory_of", nargs="*", help="whose memory to measure, if not everyone's")
    parser.add_argument(
        "--trainer_flag",
        action="append",
        default=[],
        help="for the trainer alone, as in --trainer_flag=--transport=gloo; may be repeated",
    )
    flags = parser.parse_args(arguments)
    if flags.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}")
    if "floor" in flags.peers and (flags.llama or flags.device != "cpu"):
        parser.error("the floor is for GPT-2 on a CPU")
    if "transformers" in flags.peers and not flags.llama:
        parser.error("the peer transformers needs --llama")
    return flags


def config_of(flags: argparse.Namespace) -> dict[str, object]:
    if flags.llama:
        return {
            "model_type": "llama",
            "max_position_embeddings": flags.seq_len,
            "tie_word_embeddings": True,
            **dict(zip(LLAMA_FIELDS, LLAMAS[flags.llama], strict=True)),
        }
    return {
        "model_type": "gpt2",
        "vocab_size": flags.vocab,
        "n_positions": max(1024, flags.seq_len),
        "n_embd": flags.width,
        "n_layer": flags.layers,
        "n_head": flags.width // HEAD_WIDTH,
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0),
    }


def make_jobs(flags: argparse.Namespace, folder: Path) -> dict[str, Job]:
    """Every engine gets the same description of the work."""
    (folder / "config.json").write_text(json.dumps(config_of(flags)))
    work = [
        f"--model={folder}/config.json",
        f"--batch_size={flags.batch_size}",
        f"--seq_len={flags.seq_len}",
        f"--clip={flags.clip}",
        "--lr=3e-4",
        "--weight_decay=0.1",
        f"--precision={flags.precision}",
    ]
    # Asking for NCCL keeps a trainer that has no CUDA from running on the CPU.
    transport = ["--transport=nccl"] if flags.device == "cuda" else []
    own = ["--data=mock", f"--fused={flags.fused}", *transport, *flags.trainer_flag]
    commands = {OURS: [os.environ["TRAIN"], *work, *own]}
    peer_program = str(Path(__file__).with_name("torch_train.py"))
    for peer in flags.peers:
        python = flags.deepspeed if peer == "deepspeed" else sys.executable
        commands[peer] = [python, "-B", peer_program, peer, flags.device, *work]
        if peer in OUR_VARIANTS:
            commands[peer] = [*commands[OURS], OUR_VARIANTS[peer]]
        if peer == "floor":
            commands[peer] = [os.environ["FLOOR"], *work[:3]]
    return {
        name: Job(command, flags.ranks, flags.threads, flags.device)
        for name, command in commands.items()
    }


def measure(jobs: Mapping[str, Job], flags: argparse.Namespace) -> dict[str, Result]:
    results = {name: Result() for name in jobs}
    # Engines take turns, in an order that flips, so that a machine's drift favours none.
    order = list(jobs)
    for number in range(1, flags.rounds + 1):
        for name in order:
            seconds = jobs[name].step_seconds(flags.steps)
            results[name].step_seconds.append(seconds)
            print(f"round {number:<3}{name:13}{seconds:8.3f} s", flush=True)
            if flags.memory_of is None or name in flags.memory_of:
                results[name].peak_bytes.append(peak := jobs[name].peak_bytes())
                print(f"round {number:<3}{name:13}{peak / 2**20:8.0f} MiB", flush=True)
        order.reverse()
    return results


def format_table(results: Mapping[str, Result]) -> str:
    """The speed is the median of each round's own ratio, followed by their range."""
    ours = results[OURS]
    lines = [
        "| Engine | Step (s) | Peak (MiB) | Lockstep's speed | Lockstep's memory |",
        "|---|---|---|---|---|",
    ]
    for name, result in results.items():
        pairs = zip(result.step_seconds, ours.step_seconds, strict=True)
        speeds = [theirs / own for theirs, own in pairs]
        peak = result.mebibytes()
        ratios = [
            f"{statistics.median(speeds):.2f}x ({min(speeds):.2f} to {max(speeds):.2f})",
            f"{ours.mebibytes() / peak:.2f}x" if peak and ours.peak_bytes else "",
        ]
        cells = [
            name,
            f"{statistics.median(result.step_seconds):.3f}",
            f"{peak:.0f}" if peak else "",
            *(["", ""] if name == OURS else ratios),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main(arguments: Sequence[str]) -> None:
    flags = parse_flags(arguments)
    print(", ".join(f"{name}={value}" for name, value in vars(flags).items()), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        try:
            results = measure(make_jobs(flags, Path(folder)), flags)
        except JobError as error:
            sys.exit(str(error))
    print(f"\n{format_table(results)}")


if __name__ == "__main__":
    main(sys.argv[1:])
