"""The same uneven run under each launcher, and recovery from a killed rank."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest
from jobs import (
    LOCKSTEP,
    TORCHRUN,
    finish,
    free_port,
    losses,
    require,
    run,
    started,
    uneven_run,
    wait_until,
)

NUMBERED = str(Path(os.environ["NUMBERED"]).resolve())
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]


def test_torchrun(tmp_path, expected):
    run([*TORCHRUN, "--standalone", "--nproc-per-node=2", *uneven_run(tmp_path)], tmp_path)
    assert losses(tmp_path / "metrics") == expected


def test_torchrun_after_a_restart_finds_its_old_keys(tmp_path, expected):
    fail_once = ["sh", "-c", '"$@" && test "$TORCHELASTIC_RESTART_COUNT$RANK" != 01', "sh"]
    flags = [
        "--nproc-per-node=2",
        "--max-restarts=1",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    run([*TORCHRUN, *flags, *fail_once, *uneven_run(tmp_path)], tmp_path)
    assert losses(tmp_path / "metrics") == expected * 2


def test_torchrun_names_only_the_rank_that_is_missing(tmp_path):
    absent = ["sh", "-c", 'test $RANK != 2 || exit 0; exec "$@"', "sh"]
    command = [
        *TORCHRUN,
        "--standalone",
        "--nproc-per-node=3",
        *absent,
        *uneven_run(tmp_path),
        "--timeout=4s",
    ]
    assert "train: rank 2 did not arrive" in run(command, tmp_path, 1)


def test_two_open_mpi_jobs_at_once(tmp_path, expected):
    require("mpirun")
    with contextlib.ExitStack() as stack:
        commands = [[*MPIRUN, *uneven_run(tmp_path, name)] for name in "ab"]
        # Two that start together can trip over each other's session folders.
        folders = [stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")) for _ in commands]
        jobs = [
            stack.enter_context(started(command, tmp_path, TMPDIR=folder))
            for command, folder in zip(commands, folders, strict=True)
        ]
        for job in jobs:
            finish(job)
    assert losses(tmp_path / "a") == losses(tmp_path / "b") == expected


def test_torchrun_is_stopped_with_a_checkpoint_and_not_as_a_success(tmp_path):
    flags = ["--standalone", "--nproc-per-node=2", "--shutdown-timeout=100"]
    command = [*TORCHRUN, *flags, *uneven_run(tmp_path, output="run"), "--steps=1000000"]
    with started(command, tmp_path) as job:
        wait_until(
            lambda: (tmp_path / "metrics").exists() and (tmp_path / "metrics").stat().st_size
        )
        job.terminate()
        assert "raise its --shutdown-timeout" in finish(job, 1)
    assert len(list(tmp_path.glob("run/step-*/training/manifest.json"))) == 1


@pytest.mark.parametrize("through_launcher", [False, True])
def test_a_pytorchjobs_variables(tmp_path, expected, through_launcher):
    launcher = [LOCKSTEP, "run", "--nproc=1", "--"] * through_launcher
    command = [*launcher, *uneven_run(tmp_path)]
    shared = {"WORLD_SIZE": "2", "PET_NNODES": "2", "PET_NPROC_PER_NODE": "1"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with started(command, tmp_path, RANK="1", PET_NODE_RANK="1", **shared) as worker:
        run(command, tmp_path, RANK="0", PET_NODE_RANK="0", **shared)
        finish(worker)
    assert losses(tmp_path / "metrics") == expected


def assert_each_sample_once(folder, ranks):
    size, first_step, *counts = (folder / "counts").read_text().split()
    assert (int(size), int(first_step)) == (ranks, 4)
    assert counts == ["1"] * 100


def test_our_restart_on_fewer_ranks(tmp_path):
    flags = ["--nproc=3", "--max_restarts=1", "--min_nproc=1", "--log_dir=logs"]
    output = run([LOCKSTEP, "run", *flags, "--", NUMBERED, "."], tmp_path, DOOMED="2")
    assert "restart 1 of 1, with --nproc=2" in output
    assert_each_sample_once(tmp_path, 2)
    diagnosis = run([LOCKSTEP, "logs", "logs"], tmp_path)
    assert "First error, on rank 2" in diagnosis
    assert "Kind: a kill" in diagnosis


def test_our_restart_across_nodes(tmp_path):
    flags = ["--nnodes=3", "--nproc=1", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    # The first attempt's rank 0 lingers after its peers have been started again.
    script = "test $LOCKSTEP_RESTART_COUNT = 0 || unset DOOMED; "
    script += '"$0" . || { test $RANK != 0 || sleep 2; false; }'
    with contextlib.ExitStack() as stack:
        nodes = []
        for node in range(3):
            command = [
                LOCKSTEP,
                "run",
                *flags,
                f"--node_rank={node}",
                "--max_restarts=1",
                "sh",
                "-c",
                script,
                NUMBERED,
            ]
            nodes.append(
                stack.enter_context(started(command, tmp_path, DOOMED="0" if node == 2 else "9"))
            )
        for node in nodes:
            finish(node)
    assert_each_sample_once(tmp_path, 3)


def test_torchruns_restart_on_fewer_ranks(tmp_path):
    settings = "last_call_timeout=8,keep_alive_interval=1,keep_alive_max_attempt=3"
    flags = [
        "--nnodes=1:2",
        "--max-restarts=3",
        "--rdzv-backend=c10d",
        "--local-addr=127.0.0.1",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
    ]

    def agent(ranks, is_host):
        # Until the second agent is in, there is nothing to do but wait to be restarted.
        script = 'test $WORLD_SIZE = 3 -o -d step-4 || exec sleep 100; exec "$0" . with_launcher'
        own = [f"--nproc-per-node={ranks}", f"--rdzv-conf={settings},is_host={is_host}"]
        return [*TORCHRUN, *flags, *own, "sh", "-c", script, NUMBERED]

    with (
        started(agent(2, True), tmp_path) as survivor,
        started(agent(1, False), tmp_path, DOOMED="0"),
    ):
        finish(survivor)
    assert_each_sample_once(tmp_path, 2)


def test_doctor_connects_the_ranks(tmp_path):
    output = run([LOCKSTEP, "run", "--nproc=3", "--", LOCKSTEP, "doctor", "--size_mib=1"], tmp_path)
    for fragment in [
        "lockstep run, with 3 ranks",
        "3 ranks on CPU; a barrier takes",
        "GB/s per rank",
    ]:
        assert output.count(fragment) == 1
    alone = {
        "RANK": "0",
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    assert "rank 1 did not arrive" in run(
        [LOCKSTEP, "doctor", "--timeout=1s"], tmp_path, 1, **alone
    )


def test_doctor_gives_a_fix_for_each_finding(tmp_path):
    output = run(
        [LOCKSTEP, "doctor"], tmp_path, CUDA_DEVICE_MAX_CONNECTIONS="1", GLOO_SOCKET_IFNAME="none0"
    )
    for subject in [
        "libtorch",
        "GPU",
        "Vector",
        "io_uring",
        "Shared memory",
        "Locked memory",
        "Launcher",
    ]:
        assert subject in output
    assert "Fix: unset CUDA_DEVICE_MAX_CONNECTIONS" in output
    assert "GLOO_SOCKET_IFNAME is 'none0'" in output
    assert output.count("WARN") == output.count("Fix:")
    assert "Fix: WORLD_SIZE is not set" in run([LOCKSTEP, "doctor"], tmp_path, 1, RANK="0")
