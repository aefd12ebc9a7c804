"""The Ray that Shoal starts for itself stays on loopback, and leaves nothing behind."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from shoal import Client, SamplingParams
from tests.processes import Server, is_alive, wait_for

# Only loopback exists in there, so that a failure of this test sends nothing either.
ISOLATED = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def is_loopback(address):
    address = ipaddress.ip_address(address)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_it_listens_on_loopback_only(server):
    pids = {server.process.pid, *(process.pid for process in server.descendants())}
    listeners = [c.laddr.ip for c in psutil.net_connections() if c.pid in pids and c.status == psutil.CONN_LISTEN]
    assert len(listeners) > 4
    assert [address for address in listeners if not is_loopback(address)] == []


@pytest.mark.slow
def test_it_contacts_nobody_and_leaves_the_home_folder_alone(tiny, tmp_path):
    if not (shutil.which("strace") and shutil.which("unshare")) or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs strace, and the right to make a network namespace")
    (home := tmp_path / "home").mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "XDG_", "HF_"))}
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto", "-s", "0", "-o", str(tmp_path / "trace")]
    with Server(tiny, prefix=[*ISOLATED, *trace], env=env | {"HOME": str(home)}):
        pass
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text()))
    assert addresses
    assert [address for address in addresses if not is_loopback(address)] == []
    assert list(home.iterdir()) == []


@pytest.mark.slow
def test_ctrl_c_in_mid_stream_leaves_no_process(tiny):
    with Server(tiny) as server, Client(server.address) as client:
        stream = client.stream("Hello", SamplingParams(n=128, ignore_eos=True))
        next(stream)
        processes = server.descendants()
        server.interrupt()
        assert server.process.wait(60) == 0
        assert len(processes) >= 4
        wait_for(lambda: not any(map(is_alive, processes)), 20)
        assert "Traceback" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_a_start_that_is_cut_short_leaves_no_process(tiny, number):
    server, seen = Server(tiny), set()

    def note():
        seen.update(server.descendants() if server.process.poll() is None else ())
        return seen

    def is_raylet(process):
        with suppress(psutil.NoSuchProcess):
            return process.name() == "raylet"

    wait_for(lambda: any(map(is_raylet, note())))
    server.process.send_signal(number)
    wait_for(lambda: note() and server.process.poll() is not None)
    wait_for(lambda: not any(map(is_alive, seen)), 90)
    assert "Traceback" not in server.log
