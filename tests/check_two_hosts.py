"""Trains across two network namespaces that a veth pair joins, and compares the run with that of one process.

    sudo .venv/bin/python -m tests.check_two_hosts

It needs root, iproute2 and util-linux. Each host has its own name, /dev/shm and working folder.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.training import job_file
from tests.training.comparing import CPU, assert_close

HOSTS = {"10.231.0.1": f"flowlayers{os.getpid()}a", "10.231.0.2": f"flowlayers{os.getpid()}b"}

LOG_IN = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
case $1 in {cases} esac
shift
exec ip netns exec $space unshare --uts --ipc --mount sh -c \\
    "hostname $space && mount -t tmpfs none /dev/shm && mount --bind {root}/$space {root}/{first} && $*"
"""
"""Stands in for ssh."""


def ip(*words):
    return subprocess.run(["ip", *words], check=True, stdout=subprocess.PIPE, text=True).stdout


def join_hosts():
    first, second = HOSTS.values()
    ip("link", "add", "eth0", "netns", first, "type", "veth", "peer", "name", "eth0", "netns", second)
    for address, space in HOSTS.items():
        ip("-n", space, "address", "add", f"{address}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            ip("-n", space, "link", "set", link, "up")


def check(root):
    first, second = HOSTS.values()
    for name in (first, second):
        (root / name).mkdir()
    cases = " ".join(f"{address}) space={space};;" for address, space in HOSTS.items())
    (root / "ssh").write_text(LOG_IN.format(cases=cases, root=root, first=first))
    (root / "ssh").chmod(0o755)
    mpiexec = [Path(sys.executable).with_name("mpiexec"), "-launcher", "ssh", "-launcher-exec", root / "ssh"]
    mpiexec += ["-hosts", ",".join(HOSTS), "-iface", "eth0", "-n", 3, "-wdir", root / first]
    train = [sys.executable, "-m", "flowlayers", "train", job_file.__file__, "--set=way=hybrid", "--set=units=2000"]
    command = ["timeout", 600, "ip", "netns", "exec", first, *mpiexec, *train, "--device=cpu", "--out=run"]
    subprocess.run(list(map(str, command)), check=True, stdin=subprocess.DEVNULL)

    job_file.build(units=2000).run(root / "alone", **CPU)
    assert_close(root / first / "run", root / "alone")
    assert not any((root / second).iterdir()), "only the first host may write"
    sent = int(ip("netns", "exec", second, "cat", "/sys/class/net/eth0/statistics/tx_bytes"))
    assert sent > 20 * 4 * 2000, "the values did not cross the network"
    print(f"3 ranks on 2 hosts match one process within 1e-4; the second host sent {sent:,} bytes")


if __name__ == "__main__":
    try:
        for space in HOSTS.values():
            ip("netns", "add", space)
        join_hosts()
        with tempfile.TemporaryDirectory() as folder:
            check(Path(folder))
    finally:
        for space in HOSTS.values():
            subprocess.run(["ip", "netns", "delete", space], check=False)
