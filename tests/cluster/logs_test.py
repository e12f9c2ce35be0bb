"""`lockstep logs`, on real failures and on what other programs write."""

import os

import pytest
from jobs import LOCKSTEP, run, uneven_run

TIMEOUT = (
    "[E1225 ProcessGroupNCCL.cpp:616] Watchdog caught collective operation timeout: WorkNCCL ran"
)


def diagnose(folder):
    return run([LOCKSTEP, "logs", "logs"], folder)


@pytest.mark.skipif("LOCKSTEP_TEST_SANITIZED" in os.environ, reason="a sanitizer exceeds the limit")
def test_a_rank_that_runs_out_of_memory(tmp_path):
    limit = ["sh", "-c", 'test $RANK = 0 || ulimit -d 700000; exec "$@"', "sh"]
    command = [*uneven_run(tmp_path), "--model=gpt2", "--steps=1"]
    run([LOCKSTEP, "run", "--nproc=2", "--log_dir=logs", "--", *limit, *command], tmp_path, 1)
    output = diagnose(tmp_path)
    assert "First error, on rank 1 (rank-1.log:" in output
    assert "Kind: memory" in output
    assert "only followed: rank-0.log:" in output

    # A later run on fewer ranks has nothing to do with it.
    run([LOCKSTEP, "run", "--nproc=1", "--log_dir=logs", "--", *uneven_run(tmp_path)], tmp_path)
    assert diagnose(tmp_path).startswith("No error")


def test_ranks_with_different_models(tmp_path):
    (tmp_path / "0.json").write_text('{"n_embd": 8, "n_head": 1, "n_layer": 1}')
    (tmp_path / "1.json").write_text('{"n_embd": 9, "n_head": 1, "n_layer": 1}')
    choose = ["sh", "-c", 'exec "$@" --model=$RANK.json', "sh"]
    run(
        [LOCKSTEP, "run", "--nproc=2", "--log_dir=logs", "--", *choose, *uneven_run(tmp_path)],
        tmp_path,
        1,
    )
    assert "Kind: shapes" in diagnose(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "memory"),
        ("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0", "memory"),
        ("  what():  mat1 and mat2 shapes cannot be multiplied (4x8 and 9x2)", "shapes"),
        ("slurmstepd: error: *** STEP 7.0 ON a CANCELLED AT 10:00 DUE TO TIME LIMIT ***", "a kill"),
        ("train: cannot write 'run/x': No space left on device", "storage"),
        ("RuntimeError: the reward is negative", "the program's own"),
        (
            "timed out after 10m waiting for a step: rank 10 is busy or stuck in its own code",
            "the program's own",
        ),
        ("lockstep: stopped by SIGTERM; rank 10 had to be killed", "a kill"),
        ("step 9  loss 2.1", "network"),
    ],
)
def test_the_cause_is_set_apart_from_time_outs(tmp_path, line, kind, encoding):
    folder = tmp_path / "logs/é é"
    folder.mkdir(parents=True)
    for rank in range(12):
        lines = [
            "UserWarning: out of memory, retrying",
            "x" * 10_000,
            "",
            line if rank == 10 else TIMEOUT,
        ]
        (folder / f"rank_{rank}.out").write_text("\n".join(lines), encoding, newline="\r\n")
    output = diagnose(tmp_path)
    assert f"Kind: {kind}\n" in output
    if kind != "network":
        assert "First error, on rank 10 (é é/rank_10.out:4):\n  " + line.strip() in output
        assert "and 3 more" in output


def test_a_folder_without_logs(tmp_path):
    assert "cannot read 'logs'" in run([LOCKSTEP, "logs", "logs"], tmp_path, 1)
    assert "there are no logs" in run([LOCKSTEP, "logs", "."], tmp_path, 1)
