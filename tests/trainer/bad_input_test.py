"""Bad input ends every rank with one message, whose first line names the cause."""

import os
from pathlib import Path

import pytest
from trainer_job import Rank, run_ranks, write_text


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    write_text(tmp_path / "text", 100)
    write_text(tmp_path / "blank/empty", 0)
    write_text(tmp_path / "blank/one byte", 1)
    os.mkfifo(tmp_path / "pipe")
    return tmp_path


def assert_all_fail(ranks: list[Rank], message: str) -> None:
    for rank in ranks:
        assert rank.status == 1, rank.stderr
        assert message in rank.stderr.splitlines()[0]
        assert rank.stderr.count(message) == 1
        assert "frame #" not in rank.stderr, "no backtrace"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--colour=red", "Unknown command line flag 'colour'"),
        ("--shuffle false", "unexpected argument 'false'"),
        ("--data=", "there is no data"),
        ("--data=text,", "--data has an empty path"),
        ("--batch_size=0", "--batch_size must be at least 1"),
        ("--batch_size=many", "Illegal value 'many'"),
        ("--batch_size=1000000000", "must not exceed 16777216"),
        ("--token_bits=24", "--token_bits must be 16, 32 or 64"),
        ("--flagfile=text", "line 1 of flag file 'text'"),
        ("--flagfile=blank", "cannot read flag file 'blank'"),
        ("--accumulate=0", "--accumulate must be at least 1"),
        ("--seq_len=0", "--seq_len must be at least 1"),
        ("--seq_len=17", "the model's 16 positions"),
        ("--steps=-1", "--steps must be at least 0"),
        ("--lr=nan", "--lr must be finite"),
        ("--min_lr=1", "must not exceed --lr"),
        ("--beta2=1", "--beta2 must be below 1"),
        ("--clip=-1", "--clip must be at least 0"),
        ("--deal=cards", "--deal must be one of samples, files"),
        ("--strategy=zero4", "--strategy must be one of zero3, zero2, zero1, ddp"),
        ("--precision=fp4", "--precision must be one of auto, fp32, bf16, fp16, fp8"),
        ("--optimizer=onebit_adam", "and --onebit_after need each other"),
        ("--replicas=0", "--replicas must be at least 1"),
        ("--replicas=2 --strategy=ddp", "--replicas needs a strategy that shards"),
        ("--lora_rank=33", "must not exceed the model's width of 32"),
        ("--timeout=0s", "--timeout must be"),
        ("--eval_every=1", "needs --val_data"),
        ("--data=mock --epochs=1", "give --steps"),
        ("--data=mock --schedule=cosine", "needs --steps"),
        ("--model=blank", "'blank/config.json': No such file"),
        ("--offload=tape", "--offload must be one of none, cpu, nvme"),
        ("--offload=nvme", "needs --offload_dir"),
        ("--offload=nvme --offload_dir=text", "cannot make the folder 'text'"),
        ("--offload=nvme --offload_dir=swap --io_block_kib=6", "block_size must be a multiple"),
        ("--data=mock --save_every=1", "--save_every needs --output on mock data"),
        ("--save=false --output=out", "contradicts --output"),
        ("--output=out --merge_lora", "--merge_lora needs --lora_rank"),
        ("--tensorboard=text", "cannot make the folder 'text'"),
        ("--data=pipe", "'pipe' is not a regular file"),
        ("--val_data=missing", "'missing': No such file"),
    ],
)
def test_bad_flags(folder: Path, flags: str, message: str) -> None:
    assert_all_fail(run_ranks(folder, [["--data=text", *flags.split()]]), message)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model=gpt5", "unknown model 'gpt5': give one of tiny, gpt2"),
        ("--data=text,missing", "'missing': No such file"),
        ("--data=blank", "there is no data in 'blank'"),
        ("--trace=blank", "cannot write the trace 'blank'"),
        ("--metrics=blank", "cannot write metrics file 'blank'"),
        ("--replicas=3", "--replicas (3) must divide the number of ranks (2)"),
        ("--precision=fp16 --lr=1e30 --steps=99", "the loss is not finite"),
        # These two arise within a Join, on a rank 0 that has joined.
        ("--data=blank/empty,text --deal=files --metrics=/dev/full", "No space left"),
        ("--data=blank/empty,text --deal=files --lr=1e30 --steps=9", "the loss is not finite"),
    ],
)
def test_every_rank_learns_the_cause(folder: Path, flags: str, message: str) -> None:
    assert_all_fail(run_ranks(folder, [["--data=text", *flags.split()]] * 2), message)


@pytest.mark.parametrize("unlucky", [0, 2])
def test_a_file_that_one_rank_lacks(folder: Path, unlucky: int) -> None:
    flags = [["--data=missing" if rank == unlucky else "--data=text"] for rank in range(3)]
    assert_all_fail(run_ranks(folder, flags), "'missing': No such file")


@pytest.mark.parametrize("size", [100, 200])
def test_ranks_with_different_data(folder: Path, size: int) -> None:
    write_text(folder / "other", size)
    ranks = run_ranks(folder, [["--data=text"], ["--data=other"]])
    assert_all_fail(ranks, "rank 1 has other data than rank 0")


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read any file")
def test_an_unreadable_file(folder: Path) -> None:
    (folder / "text").chmod(0)
    assert_all_fail(run_ranks(folder, [["--data=text"]] * 2), "'text': Permission denied")


def test_a_flag_file_from_windows_works_and_a_script_is_named(folder: Path) -> None:
    (folder / "outer").write_text(
        "# é\n--flagfile=inner \n\n--recompute\n", "utf-8-sig", newline="\r\n"
    )
    (folder / "inner").write_text("--data=text\n--output=run\n", newline="\r\n")
    (rank,) = run_ranks(folder, [["--flagfile", "outer"]])
    assert (rank.status, rank.stderr) == (0, "")
    assert (folder / "run/final").is_dir()
    assert_all_fail(run_ranks(folder, [["--data=text", "--output=new\r"]]), "CRLF line endings")
    (folder / "inner").write_text("--flagfile=outer")
    assert_all_fail(run_ranks(folder, [["--flagfile=outer"]]), "include itself")
