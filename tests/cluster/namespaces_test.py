"""Two hosts, as network namespaces with one link between them."""

import contextlib
import os
import subprocess
import time

import pytest
from jobs import ENV, LOCKSTEP, finish, losses, require, run, started, uneven_run, wait_until

ADDRESSES = ["10.77.0.1", "10.77.0.2"]


@pytest.fixture
def hosts(tmp_path):
    require("ip")
    names = [f"lockstep-{os.getpid()}-{i}" for i in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            if subprocess.run(["ip", "netns", "add", name], env=ENV, check=False).returncode != 0:
                pytest.skip("network namespaces need root")
            stack.callback(run, ["ip", "netns", "delete", name], tmp_path)
        run(
            f"ip -n {names[0]} link add wire type veth peer name wire netns {names[1]}".split(),
            tmp_path,
        )
        for name, address in zip(names, ADDRESSES, strict=True):
            for step in [f"addr add {address}/24 dev wire", "link set wire up", "link set lo up"]:
                run(["ip", "-n", name, *step.split()], tmp_path)
        yield names


def on_host(hosts, node, command, master=ADDRESSES[0]):
    flags = [
        "--nnodes=2",
        "--nproc=1",
        f"--node_rank={node}",
        f"--master_addr={master}",
        "--log_dir=logs",
    ]
    return ["ip", "netns", "exec", hosts[node], LOCKSTEP, "run", *flags, "--", *command]


@pytest.mark.parametrize(
    ("own_name", "env"),
    [
        (ADDRESSES[0], {}),
        (ADDRESSES[0], {"GLOO_SOCKET_IFNAME": "wire"}),
        # As some operators tell the master's pod.
        ("localhost", {"KUBERNETES_SERVICE_HOST": "set"}),
    ],
)
def test_they_train_together(hosts, tmp_path, expected, own_name, env):
    command = uneven_run(tmp_path)
    with started(on_host(hosts, 1, command), tmp_path, **env) as second:
        run(on_host(hosts, 0, command, own_name), tmp_path, **env)
        finish(second)
    assert losses(tmp_path / "metrics") == expected


@pytest.mark.parametrize("own_name", [ADDRESSES[0], "localhost"])
def test_rank_0_listens_on_one_interface_until_all_are_in(hosts, tmp_path, own_name):
    def listening():
        command = ["ip", "netns", "exec", hosts[0], "ss", "-Hltn", "sport = 29500"]
        return [line.split()[3] for line in run(command, tmp_path).splitlines()]

    command = [*uneven_run(tmp_path), "--steps=1000000"]
    env = {"KUBERNETES_SERVICE_HOST": "set", "LOCKSTEP_SECRET": "ours"}
    with started(on_host(hosts, 0, command, own_name), tmp_path, **env):
        wait_until(listening)
        assert listening() == [f"{ADDRESSES[0]}:29500"]
        assert "has another secret" in run(on_host(hosts, 1, command), tmp_path, 1)
        with started(on_host(hosts, 1, command), tmp_path, **env):
            wait_until((tmp_path / "metrics").exists)
            assert listening() == []


def test_a_cut_link_ends_both(hosts, tmp_path):
    command = [*uneven_run(tmp_path), "--steps=1000000", "--timeout=4s"]
    with (
        started(on_host(hosts, 0, command), tmp_path) as first,
        started(on_host(hosts, 1, command), tmp_path) as second,
    ):
        wait_until(
            lambda: (tmp_path / "metrics").exists() and (tmp_path / "metrics").stat().st_size
        )
        run(["ip", "-n", hosts[1], "link", "set", "wire", "down"], tmp_path)
        cut = time.monotonic()
        for process, other in [(first, 1), (second, 0)]:
            assert f"rank {other} does not respond: it is frozen, or cut off" in finish(process, 1)
        assert time.monotonic() - cut < 4 + 10
    assert "Kind: network" in run([LOCKSTEP, "logs", "logs"], tmp_path)


def test_a_bad_host_name_is_named(hosts, tmp_path):
    output = run(on_host(hosts, 1, uneven_run(tmp_path), "no-such-host.invalid"), tmp_path, 1)
    assert "cannot resolve the host name 'no-such-host.invalid'" in output
