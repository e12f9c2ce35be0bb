"""What a user who sets no safety option can count on."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from trainer_job import SMALL_MODEL, TRAIN, column, read_metrics, write_text

LOCKSTEP = Path(os.environ["LOCKSTEP"]).absolute()
STORED = Path("tests/trainer/stored").absolute()
START = "--model=config.json --data=a --batch_size=1 --sample_tokens=0 "
RESUME = "--output=run --resume=run "


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("BUILD_WORKING_DIRECTORY", raising=False)
    Path("config.json").write_text(json.dumps(SMALL_MODEL))
    for name in "ab":
        write_text(tmp_path / name, 129)  # An epoch is 8 steps.


def train(flags, status=0):
    """Returns the metrics of a success, and the message of a failure."""
    Path(".metrics").unlink(missing_ok=True)
    command = [TRAIN, "--metrics=.metrics", *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == status, result.stderr
    return result.stderr if status else read_metrics(Path(".metrics"))


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def step_of(checkpoint):
    return column(train(f"--resume={checkpoint} --steps=0 --val_data=a"), "step")[0]


@contextlib.contextmanager
def training(flags, launcher=()):
    command = [*launcher, TRAIN, *flags.split(), "--steps=1000000", "--metrics=.live"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            deadline = time.monotonic() + 60
            while not Path(".live").exists() or Path(".live").stat().st_size < 500:
                assert time.monotonic() < deadline
                time.sleep(0.02)
            yield job
        finally:
            job.kill()


def test_a_run_that_trains_nothing_writes_nothing():
    train(START + "--steps=5 --save_every=2 --output=run")
    Path("run/final/README.md").write_text("mine")
    before = files_in(".")
    train("--steps=0 --resume=run/step-2 --output=run")
    train(START + RESUME + "--steps=5")
    train("--resume=run")
    train(START + "--steps=0 --output=new")
    assert files_in(".") == before | {Path(".metrics"): b""}
    assert sorted(os.listdir()) == [".metrics", "a", "b", "config.json", "run"]

    train(RESUME + "--steps=6")
    assert step_of("run/final") == 6
    assert Path("run/final/README.md").read_text() == "mine"


def test_no_checkpoint_gives_way_to_an_earlier_step():
    train(START + "--steps=7 --save_every=2 --output=run")
    train("--resume=run/step-2 --output=run --steps=3 --save_every=1 --keep_last=1")
    steps = {name: step_of(f"run/{name}") for name in os.listdir("run")}
    assert steps == {"final": 7, "final-3": 3} | {f"step-{i}": i for i in [2, 3, 4, 6]}


@pytest.mark.parametrize("size", [129, 9 << 20])
def test_other_data_of_the_same_size_is_refused_within_an_epoch(size):
    text = write_text(Path("a"), 129) * (size // 129)
    Path("a").write_bytes(text)
    train(START + "--steps=2 --output=run")
    Path("copy").write_bytes(text)
    Path("a").write_bytes(text[:60] + text[60:-60].upper() + text[-60:])
    assert "within an epoch of other data" in train(RESUME + "--steps=3", 1)
    assert column(train(RESUME + "--steps=3 --data=copy"), "step") == [3]


def test_other_data_after_an_epoch_is_trained_on_or_refused():
    train(START + RESUME)
    assert "raise --steps or --epochs" in train(START + RESUME + "--data=b", 1)
    assert sum(column(train(START + RESUME + "--data=b --epochs=2"), "tokens")) == 128


def test_another_base_model_is_refused():
    for seed in range(2):
        train(START + f"--steps=1 --seed={seed} --output=base{seed}")
    train(START + RESUME + "--model=base0/final --steps=1")
    for other in ["base1/final", "config.json"]:
        assert "did not start from the weights" in train(RESUME + f"--model={other} --steps=2", 1)
    shutil.move("base0/final", "moved")
    train(RESUME + "--steps=2")
    assert column(train(RESUME + "--model=moved --steps=3"), "step") == [3]


def test_flags_left_out_keep_the_runs_values():
    flags = "--lr=0.01 --schedule=cosine --warmup_steps=2 --seed=3 --seq_len=8 --dropout=0.1 "
    flags += "--optimizer=sgd --clip=0.5 --steps=6 --save_every=2 --output=run"
    whole = train(START + flags)
    rest = train("--resume=run/step-2")
    for name in ["step", "lr", "loss"]:
        assert column(rest, name) == column(whole[2:], name)
    Path("flags").write_text("--lr=3e-4\n--schedule=constant\n")
    assert set(column(train("--resume=run/step-2 --flagfile=flags"), "lr")) == {3e-4}
    assert column(train("--resume=run/step-2 --epochs=1"), "step")[-1] == 16


def test_a_resume_without_a_model_passes_over_a_damaged_config():
    train(START + "--steps=3 --save_every=2 --output=run")
    os.truncate("run/final/config.json", 5)
    assert column(train(RESUME), "step") == [3]


def test_a_checkpoint_of_format_version_1_keeps_its_rate():
    """It is step 2 of a run at --lr=0.01, whose metrics are stored beside it."""
    flags = f"--resume={STORED}/version-1 --data=a --batch_size=1 --steps=4 "
    rest = train(flags + "--output=run")
    assert column(rest, "lr") == [0.01, 0.01]
    expected = column(read_metrics(STORED / "version-1.jsonl")[2:], "loss")
    assert column(rest, "loss") == pytest.approx(expected, rel=1e-5)
    assert column(train(RESUME + "--steps=5"), "lr") == [0.01]
    assert column(train(flags + "--lr=0.02"), "lr") == [0.02, 0.02]


def test_one_live_run_has_an_output_and_a_killed_one_does_not():
    with training(START + RESUME):
        assert "in use by a run that is still going" in train(START + RESUME, 1)
    train(START + RESUME)
    assert os.listdir("run") == ["final"]


def test_a_run_on_real_data_saves_without_being_told():
    train(START + "--save=false")
    train(START + "--data=mock --steps=1")
    assert not list(Path().glob("run-*"))
    # The second does not take the first one's checkpoint for data.
    Path("config.json").rename(".config.json")
    tokens = [
        sum(column(train(START + "--data=. --model=.config.json"), "tokens")) for _ in range(2)
    ]
    assert tokens[0] == tokens[1]
    assert len(list(Path().glob("run-*/final/model.safetensors"))) == 2


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGHUP, 143)])
def test_ctrl_c_or_a_lost_terminal_saves_to_the_folder_that_was_named(number, status):
    with training(START) as job:
        line = next(line for line in job.stdout if line.startswith("checkpoints go to "))
        job.stdout.close()  # As Ctrl-C ends a `tee`.
        job.send_signal(number)
        assert job.wait(60) == status
    assert step_of(line.split()[-1]) == read_metrics(Path(".live"))[-1]["step"]


def test_a_second_ctrl_c_ends_at_once():
    # Rank 1 is suspended, so rank 0 cannot save.
    script = 'echo $$ >pid$RANK; exec "$@"'
    with training(START, [LOCKSTEP, "run", "--nproc=2", "sh", "-c", script, "sh"]) as job:
        first, second = (int(Path(f"pid{rank}").read_text()) for rank in range(2))
        os.kill(second, signal.SIGSTOP)
        for _ in range(2):
            time.sleep(0.3)
            os.kill(first, signal.SIGINT)
        assert job.wait(60) == 128 + signal.SIGINT


def test_a_long_step_and_its_save_outlast_the_launchers_patience():
    flags = "--model=config.json --data=mock --batch_size=1 --accumulate=1500 --output=run"
    command = [LOCKSTEP, "run", "--nproc=2", "--kill_after=500ms", TRAIN, *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            next(line for line in job.stdout if "checkpoints go to" in line)
            time.sleep(0.3)
            job.terminate()
            assert job.wait(100) == 143
        finally:
            job.kill()
    assert [path.name[:5] for path in Path("run").iterdir()] == ["step-"]


def test_a_killed_run_loses_no_more_than_the_time_between_autosaves():
    train(START + "--steps=5 --autosave_every=1ns --output=run")
    assert sorted(os.listdir("run")) == ["autosave-4", "final"]


@pytest.mark.parametrize("more", ["--val_data=mock", "", "--steps=3 --save_every=1 --keep_last=1"])
def test_a_diverged_run_fails_and_pushes_out_nothing(more):
    train(START + "--steps=1 --save_every=1 --output=run")
    before = files_in("run")
    assert "not finite" in train(RESUME + f"--steps=2 --lr=1e30 {more}", 1)
    assert files_in("run") == before


def test_a_validation_loss_that_is_not_finite_is_a_failure():
    flags = "--model=config.json --data=mock --steps=1 --lr=1e30 --val_data=mock"
    assert "validation loss is not finite" in train(flags, 1)


def test_a_checkpoint_of_format_version_2_keeps_its_adapters():
    """It is step 2 of a run with --lora_rank=2, whose losses are stored beside it."""
    flags = f"--resume={STORED}/version-2-lora --data=a "
    expected = column(read_metrics(STORED / "version-2-lora.jsonl")[2:], "loss")
    assert column(train(flags + "--output=run"), "loss") == pytest.approx(expected, rel=1e-6)
    assert "alpha of 1 times their rank" in train(flags + "--lora_alpha=4", 1)
    flags = f"--model={STORED}/version-2-lora --val_data=a "
    assert "Give the --lora_rank" in train(flags, 1)
    assert "alpha of 1 times their rank" in train(flags + "--lora_rank=2 --lora_alpha=4", 1)
    resumed = train(f"--resume={STORED}/version-2-lora --steps=0 --val_data=a")
    loaded = train(flags + "--lora_rank=2")
    assert column(loaded, "val_loss") == pytest.approx(column(resumed, "val_loss"), rel=1e-6)
