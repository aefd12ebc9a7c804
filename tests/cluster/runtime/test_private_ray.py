"""The Ray that Shoal starts for itself stays on loopback, and leaves nothing behind."""

import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import grpc
import psutil
import pytest
import ray

from shoal import Client, ConfigError, Engine, SamplingParams
from shoal.cluster.runtime import ray_session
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


@pytest.mark.slow
def test_an_engine_changes_nothing_in_its_process(tiny):
    command = [sys.executable, "-m", "tests.cluster.runtime.host_program", tiny, "{}"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[3])
    assert json.loads(printed.splitlines()[-1]) == {"tokens": 3, "changed": []}


def test_ray_needs_its_token(server):
    [gcs] = [process for process in server.descendants() if process.name() == "gcs_server"]
    [port] = {each.laddr.port for each in gcs.net_connections() if each.status == psutil.CONN_LISTEN}
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        call = channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetAllNodeInfo")
        assert call(b"", metadata=[("authorization", f"Bearer {gcs.environ()['RAY_AUTH_TOKEN']}")])
        with pytest.raises(grpc.RpcError) as refused:
            call(b"")
    assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("source", ["ray_address", "RAY_ADDRESS", "ray.init"])
def test_ray_client_is_refused_with_the_reason(tiny, monkeypatch, source):
    address = "ray://127.0.0.1:10001"
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("it tried to connect"))
    monkeypatch.setattr(ray, "is_initialized", lambda: source == "ray.init")
    monkeypatch.setattr(ray.util.client.ray, "is_connected", lambda: source == "ray.init")
    monkeypatch.setattr(ray_session._Shared, "ref_count", 0)
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(ConfigError, match=r"Ray Client \(ray://.*which cannot carry the streams"):
        Engine(tiny, ray_address={"ray_address": address, "RAY_ADDRESS": "auto"}.get(source))


# Ray's agents get no further than Python's own start while the file `busy` exists, as if the machine had no time.
STARVE_AGENTS = """
import os, pathlib, sys, time
if any(word.endswith(("dashboard/agent.py", "agent/main.py")) for word in sys.orig_argv):
    folder = pathlib.Path(__file__).parent
    (folder / "starved").touch()
    while (folder / "busy").exists():
        time.sleep(0.05)
"""
TWO_TASKS = """
import os, ray
from shoal.cluster.runtime.ray_session import ray_session
with ray_session(num_actors=1):
    task = ray.remote(lambda: os.environ.get("GREETING", "plain"))
    print(ray.get(task.remote()), flush=True)
    input()
    print(ray.get(task.options(runtime_env={"env_vars": {"GREETING": "hello"}}).remote()))
"""


@pytest.mark.slow
def test_it_waits_for_no_agent_and_has_runtime_environments_later(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STARVE_AGENTS)
    (tmp_path / "busy").touch()
    options = {"env": os.environ | {"PYTHONPATH": str(tmp_path)}, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", TWO_TASKS], text=True, **options) as program:
        try:
            assert program.stdout.readline() == "plain\n"
            wait_for((tmp_path / "starved").exists)
        finally:
            (tmp_path / "busy").unlink()
        assert program.communicate("\n")[0] == "hello\n"
