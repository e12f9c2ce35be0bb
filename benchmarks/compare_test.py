"""The benchmark runs, and its arithmetic is right. No test here looks at how long anything took."""

import subprocess
import sys
from pathlib import Path

import compare
import pytest
import targets
import torch
import torch_train
from measure import Job, proportional_bytes

TINY = ["--layers=1", "--width=64", "--vocab=64", "--seq_len=8", "--steps=1", "--rounds=1"]


def test_speed_is_the_median_of_the_rounds_ratios() -> None:
    results = {
        "lockstep": compare.Result([100 << 20], [1, 2, 4]),
        "fsdp2": compare.Result([400 << 20], [3, 10, 8]),
    }
    last_row = compare.format_table(results).splitlines()[-1]
    assert last_row == "| fsdp2 | 8.000 | 400 | 3.00x (2.00 to 5.00) | 0.25x |"


def test_a_target_is_judged_by_the_median() -> None:
    assert str(targets.Row("w", "f", [1, 1.9, 9], "it", least=2)).endswith("2: **missed** |")
    assert str(targets.Row("w", "f", [1, 1.9, 9], "it", most=2)).endswith("2: met |")


def test_shared_pages_count_once() -> None:
    program = """
import os, sys
block = b"x" * (200 << 20)
if child := os.fork():
    print(child, flush=True)
sys.stdin.read()
if child:
    os.wait()
"""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", program], stdin=pipe, stdout=pipe) as parent:
        assert parent.stdout
        pids = [parent.pid, int(parent.stdout.readline())]
        assert 200 << 20 < sum(map(proportional_bytes, pids)) < 250 << 20


def test_gpu_memory_is_the_peak_above_what_was_in_use(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    (tmp_path / "used").write_text("100\n7\n")
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ncat {tmp_path}/used | tee {tmp_path}/seen")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.chdir(tmp_path)
    rank = """printf '400\n9\n' >next; mv next used
              for _ in $(seq 600); do grep -q 400 seen && break; sleep 0.1; done
              touch "${2#--metrics=}" """
    assert Job(["sh", "-c", rank, "rank"], 1, 1, "cuda").peak_bytes() == 302 << 20


def test_the_bf16_peer_runs(tmp_path: Path) -> None:
    flags = compare.parse_flags([*TINY, "--precision=bf16", "--ranks=1", "--llama=tiny"])
    assert compare.make_jobs(flags, tmp_path)["fsdp2"].step_seconds(1) > 0


def test_the_llama_peers_are_the_same_model() -> None:
    config = compare.config_of(compare.parse_flags(["--llama=tiny"]))
    (plain, _), (theirs, _) = (
        torch_train.build(config, peer) for peer in ["fsdp2", "transformers"]
    )
    ours = dict(plain.named_parameters())
    names = "embedding h.0.query h.0.key h.0.value h.0.out h.0.gate h.0.up h.0.down"
    names += " h.0.attention_norm h.0.mlp_norm norm"
    for name, parameter in zip(names.split(), theirs.parameters(), strict=True):
        parameter.data = ours[f"{name}.weight"].data.normal_(std=0.2)
    tokens = torch.randint(256, (2, 9))
    torch.testing.assert_close(plain(tokens), theirs(tokens))


def test_runs_beside_fsdp2(capsys: pytest.CaptureFixture[str]) -> None:
    compare.main([*TINY, "--clip=1", "--peers", "fsdp2", "floor"])
    rows = capsys.readouterr().out.splitlines()[-3:]
    assert [row.split()[1] for row in rows] == ["lockstep", "fsdp2", "floor"]


def test_a_failed_run_shows_its_output() -> None:
    with pytest.raises(SystemExit, match="--deal must be one of"):
        compare.main([*TINY, "--trainer_flag=--deal=cards"])
