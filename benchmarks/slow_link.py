"""Two hosts, as network namespaces with one link between them. Needs root, `ip` and `tc`."""

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator

from measure import Hosts, JobError

ADDRESSES = ["10.78.0.1", "10.78.0.2"]
INTERFACE = "wire"


def _run(command: str) -> str:
    try:
        done = subprocess.run(command.split(), capture_output=True, text=True, check=False)
    except OSError as error:
        raise JobError(f"`{command}` cannot be run: {error}") from error
    if done.returncode != 0:
        raise JobError(f"`{command}` failed: {done.stderr.strip()}")
    return done.stdout


@contextlib.contextmanager
def linked_hosts() -> Iterator[Hosts]:
    first, second = names = [f"lockstep-benchmark-{os.getpid()}-{i}" for i in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {first} link add {INTERFACE} type veth peer name {INTERFACE} netns {second}")
        for name, address in zip(names, ADDRESSES, strict=True):
            _run(f"ip -n {name} addr add {address}/24 dev {INTERFACE}")
            for device in [INTERFACE, "lo"]:
                _run(f"ip -n {name} link set {device} up")
        yield Hosts(names, ADDRESSES[0], INTERFACE)


def bytes_sent(hosts: Hosts) -> int:
    """By the first host so far, headers included."""
    (link,) = json.loads(_run(f"ip -n {hosts.namespaces[0]} -json -stats link show {INTERFACE}"))
    return int(link["stats64"]["tx"]["bytes"])


@contextlib.contextmanager
def limited(hosts: Hosts, bytes_per_second: float) -> Iterator[None]:
    """In each direction."""
    bucket = f"tbf rate {bytes_per_second:.0f}bps burst 256kb latency 50ms"
    with contextlib.ExitStack() as stack:
        for name in hosts.namespaces:
            _run(f"tc -n {name} qdisc add dev {INTERFACE} root {bucket}")
            stack.callback(_run, f"tc -n {name} qdisc delete dev {INTERFACE} root")
        yield
