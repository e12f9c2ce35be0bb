"""A real Slurm with two nodes, both on loopback."""

import contextlib
import getpass
import json
import socket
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

HOSTILE = [
    "two words",
    "it's",
    '"$HOME"',
    "`id`",
    "$(touch x)",
    "a\nb",
    "#SBATCH --hold",
    "\\",
    "",
    "é;*",
    "c\r\nd",
]


@pytest.fixture(scope="module")
def slurm():
    require("slurmctld", "slurmd", "sbatch")
    # The paths of sockets must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, contextlib.ExitStack() as daemons:
        user, host = getpass.getuser(), socket.gethostname().split(".")[0]
        nodes = ["node-08", "node-09"]
        settings = (
            f"ClusterName=test SlurmctldHost={host}(127.0.0.1) SlurmctldPort={free_port()} "
            f"SlurmUser={user} SlurmdUser={user} AuthType=auth/none CredType=cred/none "
            "ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none "
            "SlurmdParameters=config_overrides CommunicationParameters=NoCtldInAddrAny,NoInAddrAny "
            "SelectType=select/cons_tres SelectTypeParameters=CR_CPU ReturnToService=2 "
            "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0 "
            f"StateSaveLocation={folder} "
            f"SlurmdSpoolDir={folder}/%n SlurmctldPidFile={folder}/ctld.pid "
            f"SlurmdPidFile={folder}/%n.pid "
            f"SlurmctldLogFile={folder}/ctld.log SlurmdLogFile={folder}/%n.log MailProg=/bin/true"
        ).split()
        for node in nodes:
            Path(folder, node).mkdir()
            settings.append(
                f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} CPUs=2"
            )
        settings.append(f"PartitionName=all Nodes={','.join(nodes)} Default=YES State=UP")
        Path(folder, "slurm.conf").write_text("\n".join(settings) + "\n")
        env = {"SLURM_CONF": f"{folder}/slurm.conf"}
        for daemon in ["slurmctld -D", *(f"slurmd -D -N {node}" for node in nodes)]:
            daemons.enter_context(
                started(["sh", "-c", f"exec {daemon} >/dev/null 2>&1"], folder, **env)
            )
        wait_until(
            lambda: run(["sh", "-c", "sinfo -h -t idle -o %D || true"], folder, **env) == "2\n"
        )
        yield env
        run(["scancel", "--user", user], folder, **env)


def write_script(folder, *arguments):
    script = run([LOCKSTEP, "sbatch", "--nodes=2", "--nproc=1", "--gpus=0", *arguments], folder)
    (folder / "job.sh").write_text(script)


def test_the_generated_script(slurm, tmp_path, expected):
    folder = tmp_path / 'it\'s 100% "here" $HOME'
    folder.mkdir()
    script = 'printf "%s\\0" "$@" >arguments; echo "$LOCKSTEP_SECRET" >secret$RANK; '
    record = ["sh", "-c", script + 'shift 11; exec "$@"', "sh"]
    write_script(folder, '--name=a "b" #c $d\\', "--", *record, *HOSTILE, *uneven_run(folder))
    job = run(["sbatch", "--wait", "--parsable", "job.sh"], folder, **slurm).strip()
    assert losses(folder / "metrics") == expected
    assert (folder / "arguments").read_bytes().decode().split("\0")[:11] == HOSTILE
    (secret,) = {(folder / f"secret{rank}").read_text().strip() for rank in range(2)}
    assert len(secret) == 32
    assert secret not in (folder / "job.sh").read_text()
    assert 'JobName=a "b" #c $d\\\n' in run(["scontrol", "show", "job", job], folder, **slurm)
    assert "[rank 0] step" in (folder / f"logs/{job}.out").read_text()
    assert "No error in 5 logs" in run([LOCKSTEP, "logs", f"logs/{job}"], folder)


def test_slurms_warning_of_the_time_limit_saves_a_checkpoint(slurm, tmp_path):
    command = [*uneven_run(tmp_path, output="run"), "--steps=1000000"]
    # Slurm looks at time limits every half minute, and may warn up to a minute early.
    write_script(tmp_path, "--cpus=1", "--time=5m", "--save_before=250s", "--", *command)
    job = run(["sbatch", "--parsable", "job.sh"], tmp_path, **slurm).strip()
    wait_until(lambda: "ExitCode=143:" in run(["scontrol", "show", "job", job], tmp_path, **slurm))
    last = json.loads((tmp_path / "metrics").read_text().splitlines()[-1])["step"]
    assert [path.name for path in (tmp_path / "run").iterdir()] == [f"step-{last}"]


def test_two_sruns_at_once_with_no_master_given(slurm, tmp_path, expected):
    first, second = (["srun", "-N2", "-n2", *uneven_run(tmp_path, name)] for name in "ab")
    with started(first, tmp_path, **slurm) as job:
        run(second, tmp_path, **slurm)
        finish(job)
    assert losses(tmp_path / "a") == losses(tmp_path / "b") == expected


def test_srun_torchrun(slurm, tmp_path, expected):
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    run(["srun", "-N1", "-n1", *TORCHRUN, *flags, *uneven_run(tmp_path)], tmp_path, **slurm)
    assert losses(tmp_path / "metrics") == expected
