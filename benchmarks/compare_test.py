"""The benchmark runs, and its arithmetic is right. No test here looks at how long anything took."""

import subprocess
import sys

import compare
import pytest
from measure import proportional_bytes

TINY = ["--layers=1", "--width=64", "--vocab=64", "--seq_len=8", "--steps=1", "--rounds=1"]


def test_speed_is_the_median_of_the_rounds_ratios() -> None:
    results = {
        "lockstep": compare.Result(100 << 20, [1, 2, 4]),
        "fsdp2": compare.Result(400 << 20, [3, 10, 8]),
    }
    last_row = compare.format_table(results).splitlines()[-1]
    assert last_row == "| fsdp2 | 8.000 | 400 | 3.00x (2.00 to 5.00) | 0.25x |"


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


def test_runs_beside_fsdp2(capsys: pytest.CaptureFixture[str]) -> None:
    compare.main([*TINY, "--clip=1", "--peers=fsdp2"])
    rows = capsys.readouterr().out.splitlines()[-2:]
    assert [row.split()[1] for row in rows] == ["lockstep", "fsdp2"]


def test_a_failed_run_shows_its_output() -> None:
    with pytest.raises(SystemExit, match="--deal must be one of"):
        compare.main([*TINY, "--trainer_flag=--deal=cards"])
