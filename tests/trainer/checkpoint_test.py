"""--output, --resume, SIGTERM and the event file."""

import io
import json
import os
import signal
import struct
import subprocess
import time
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from trainer_job import (
    COMMON_FLAGS,
    SMALL_MODEL,
    TRAIN,
    column,
    read_metrics,
    run_ranks,
    train,
    write_text,
)

MEASURED = {"step_s", "exposed_s", "mfu", "peak_memory_bytes"}
UNEVEN = (
    "--data=a,b,c --deal=files --seq_len=8 --batch_size=2 --accumulate=2 --epochs=2 --val_data=b "
    "--lr=0.003 --schedule=cosine --warmup_steps=2 --dropout=0.1"
)


@pytest.fixture
def folder(tmp_path):
    for name, size in [("a", 30), ("b", 150), ("c", 20)]:
        write_text(tmp_path / name, size)
    return tmp_path


def weights(checkpoint):
    files = sorted(checkpoint.glob("*.safetensors")) or sorted(checkpoint.glob("*/*.safetensors"))
    assert files
    tensors = {name: value for path in files for name, value in load_file(path).items()}
    return {name: value.tobytes() for name, value in tensors.items() if "/" not in name}


def untimed(metrics):
    return [
        {name: value for name, value in line.items() if name not in MEASURED} for line in metrics
    ]


@pytest.mark.parametrize(
    "flags",
    [
        "--save_in_background",
        "--precision=fp16 --lora_rank=2",
        "--precision=bf16 --offload=nvme --offload_dir=swap",
    ],
)
def test_resuming_gives_the_same_bits(folder, flags):
    flags = [*UNEVEN.split(), *flags.split()]
    whole, _ = train(folder, 2, *flags, "--output=whole", "--save_every=1")
    assert column(whole, "active_ranks") == [2, 2, 1, 1, 1] * 2
    # While both ranks train, after rank 0 has joined, and between epochs.
    for step in [1, 3, 5]:
        rest, _ = train(folder, 2, *flags, f"--resume=whole/step-{step}", f"--output=from{step}")
        assert untimed(rest) == untimed(whole[step:])
        assert weights(folder / f"from{step}/final") == weights(folder / "whole/final")


def test_resuming_on_other_numbers_of_ranks(folder):
    flags = ["--data=a,b,c", "--seq_len=4", "--epochs=2", "--lr=0.003", "--schedule=cosine"]
    whole, _ = train(folder, 4, *flags, "--batch_size=3", "--output=run", "--save_every=2")
    for ranks, strategy in [(1, "zero3"), (3, "ddp"), (6, "zero2")]:
        more = [f"--batch_size={12 // ranks}", f"--strategy={strategy}", "--resume=run/step-2"]
        rest, _ = train(folder, ranks, *flags, *more)
        for name in ["step", "tokens", "lr", "loss", "grad_norm"]:
            assert column(rest, name) == pytest.approx(column(whole[2:], name), rel=1e-4), name


def test_files_dealt_to_three_ranks_are_finished_by_two_and_then_by_four(folder):
    flags = "--data=a,b,c --deal=files --seq_len=4 --batch_size=2 --epochs=1 --output=o --resume=o"
    tokens = []
    for ranks, limit in [(3, 2), (2, 4), (4, 99)]:
        tokens += column(train(folder, ranks, *flags.split(), f"--steps={limit}")[0], "tokens")
    assert sum(tokens) == 29 + 149 + 19
    next_epoch, _ = train(folder, 4, *flags.split(), "--epochs=2", "--seed=9")
    assert column(next_epoch, "active_ranks")[0] == 3


def test_resume_takes_the_newest_whole_one_and_the_flags_rate(folder):
    flags = ["--data=b", "--batch_size=1", "--output=run", "--save_every=2", "--keep_last=2"]
    train(folder, 2, *flags, "--steps=7")
    assert sorted(os.listdir(folder / "run")) == ["final", "step-4", "step-6"]
    os.truncate(folder / "run/final/training/rank-1.safetensors", 100)
    more = ["--steps=8", "--resume=run", "--lr=0.5e-3", "--metrics=more"]
    first, second = run_ranks(folder, [flags + more] * 2)
    assert (first.status, second.status) == (0, 0)
    assert "final/training/rank-1.safetensors' is damaged" in first.stderr
    assert [(line["step"], line["lr"]) for line in read_metrics(folder / "more")] == [
        (7, 5e-4),
        (8, 5e-4),
    ]
    assert sorted(os.listdir(folder / "run")) == ["final", "step-6", "step-8"]


def test_what_cannot_be_resumed_leaves_the_checkpoint_alone(folder):
    train(folder, 2, "--data=b", "--batch_size=1", "--steps=1", "--output=run")
    before = weights(folder / "run/final")
    (folder / "heads.json").write_text(json.dumps({**SMALL_MODEL, "n_head": 4}))
    (folder / "deeper.json").write_text(json.dumps({**SMALL_MODEL, "n_layer": 3}))
    for flags, message in [
        ("--output=run", "holds another run's checkpoints"),
        ("--resume=nowhere", "'nowhere' is no checkpoint"),
        ("--resume=run --output=run --data=a", "within an epoch of other data"),
        ("--resume=run --output=run --model=deeper.json", "run/final"),
        ("--resume=run --output=run --optimizer=sgd", "does not fit SGD"),
        ("--resume=run --model=heads.json", "with 2 heads, eps 1e-05, and --model has 4 heads"),
        ("--output=a/run", "cannot write to --output 'a/run'"),
    ]:
        for rank in run_ranks(folder, [["--data=b", *flags.split()]] * 2):
            assert rank.status == 1
            assert message in rank.stderr.splitlines()[0]
    assert weights(folder / "run/final") == before


@pytest.mark.parametrize(
    ("receiver", "number", "status"),
    [
        ("launcher", signal.SIGTERM, 143),
        ("rank 1", signal.SIGTERM, 143),
        ("launcher", signal.SIGINT, 130),
    ],
)
def test_a_signal_saves_and_ends_cleanly(folder, receiver, number, status):
    train(folder, 1, "--data=a", "--steps=0")  # It writes config.json.
    flags = ["--model=config.json", "--data=a,b", "--deal=files", "--batch_size=1", "--output=run"]
    launcher = [Path(os.environ["LOCKSTEP"]).absolute(), "run", "--nproc=2", "--"]
    wrapper = ["sh", "-c", 'echo $$ >pid$RANK; exec "$@"', "sh"]
    command = [
        *launcher,
        *wrapper,
        TRAIN,
        *COMMON_FLAGS,
        *flags,
        "--steps=100000",
        "--metrics=first",
    ]
    with subprocess.Popen(command, cwd=folder) as job:
        try:
            deadline = time.monotonic() + 60
            while not (folder / "first").exists() or (folder / "first").stat().st_size < 500:
                assert time.monotonic() < deadline
                time.sleep(0.02)
            pid = job.pid if receiver == "launcher" else int((folder / "pid1").read_text())
            os.kill(pid, number)
            assert job.wait(60) == status
        finally:
            job.kill()
    last = read_metrics(folder / "first")[-1]["step"]
    assert os.listdir(folder / "run") == [f"step-{last}"]
    rest, _ = train(folder, 2, *flags, "--resume=run", f"--steps={last + 2}")
    whole, _ = train(folder, 2, *flags[:-1], f"--steps={last + 2}")
    assert untimed(rest) == untimed(whole[last:])


def masked_crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def read_varint(stream):
    byte = stream.read(1)[0]
    return byte if byte < 128 else byte - 128 + 128 * read_varint(stream)


def fields_of(message):
    stream = io.BytesIO(message)
    while stream.tell() < len(message):
        number, kind = divmod(read_varint(stream), 8)
        size = {1: 8, 5: 4}.get(kind) or read_varint(stream)
        yield number, size if kind == 0 else stream.read(size)


def events_in(folder):
    """By the field numbers of TensorFlow's event.proto."""
    (path,) = folder.glob("events.out.tfevents.*")
    stream = io.BytesIO(path.read_bytes())
    while length := stream.read(8):
        assert stream.read(4) == masked_crc32c(length)
        event = stream.read(*struct.unpack("<Q", length))
        assert stream.read(4) == masked_crc32c(event)
        yield dict(fields_of(event))


def test_the_event_file_holds_the_metrics_and_marks_a_resume(folder):
    flags = ["--data=b", "--val_data=a", "--batch_size=1", "--steps=130"]
    metrics, _ = train(folder, 1, *flags, "--tensorboard=logs/first", "--output=run")
    version, *events = events_in(folder / "logs/first")
    assert version[3] == b"brain.Event:2"
    for event, line in zip(events, metrics, strict=True):
        values = [dict(fields_of(value)) for _, value in fields_of(event[5])]
        scalars = {value[1].decode(): struct.unpack("<f", value[2])[0] for value in values}
        assert {"step": event[2], **scalars} == pytest.approx(line, rel=1e-6)
    train(folder, 1, *flags, "--tensorboard=logs/second", "--resume=run")
    start = list(events_in(folder / "logs/second"))[1]
    assert (start[2], dict(fields_of(start[7]))) == (131, {1: 1})
