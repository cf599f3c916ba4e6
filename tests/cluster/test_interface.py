"""launch/node.sh tells gloo which network to use. Stand-ins answer for the system's commands, and for Python."""

import os
import subprocess

import pytest

from tests.launcher import ROOT

STAND_INS = {
    "getent": """case $2 in
        head) for address in $HEAD_ADDRESSES; do echo "$address STREAM head"; done ;;
        peer) echo "192.0.2.9 STREAM peer" ;;
        *) exit 2 ;;
    esac""",
    "ip": """case "$*" in
        "-o route get 192.0.2.1") echo "local 192.0.2.1 dev lo table local src 192.0.2.1 uid 0" ;;
        "-o route get 192.0.2."*) echo "$4 via 192.0.2.254 dev ib0 src 192.0.2.1 uid 0" ;;
        "-o address show to 192.0.2.1") echo "3: bond0    inet 192.0.2.1/24 scope global bond0" ;;
        "-o route show default") [ -z "$NO_ROUTE" ] && echo "default via 198.51.100.1 dev eth0 proto dhcp" ;;
        *) exit 2 ;;
    esac""",
    "python": 'echo "${GLOO_SOCKET_IFNAME-unset}"',
}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"HEAD_ADDRESSES": "192.0.2.7"}, "ib0"),
        ({"HEAD_ADDRESSES": "192.0.2.1"}, "bond0"),
        ({"HEAD_ADDRESSES": "127.0.1.1 192.0.2.1"}, "bond0"),
        ({"HEAD_ADDRESSES": "127.0.1.1", "PEER": "peer"}, "ib0"),
        ({"HEAD_ADDRESSES": "127.0.1.1"}, "eth0"),
        ({"HEAD": "unknown", "NO_ROUTE": "1"}, "unset"),
        ({"HEAD_ADDRESSES": "192.0.2.7", "GLOO_SOCKET_IFNAME": "mine"}, "mine"),
        ({"HEAD_ADDRESSES": "192.0.2.7", "NODES": "1"}, "unset"),
        ({"HEAD": "127.0.0.1"}, "unset"),
    ],
    ids=str,
)
def test_gloo_gets_the_interface_that_reaches_the_other_nodes(tmp_path, environment, expected):
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    usual = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "NODES": "2", "HEAD": "head", "PROCESSES": "1"}
    output = subprocess.check_output([ROOT / "launch/node.sh", "train.py"], env=usual | environment, text=True)
    assert output.strip() == expected
