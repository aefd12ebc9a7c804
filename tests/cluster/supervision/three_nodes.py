"""A head and two nodes, each in a network namespace with no route out. Run it in a new namespace, with a model."""

import subprocess
import sys
from contextlib import closing

import psutil

from shoal import Client
from tests.cluster.supervision.streams import unaffected_streams, wait_until_ready, with_faults, workers
from tests.mirror import assert_index_is_true
from tests.processes import Server, fresh_status, is_alive, wait_for
from tests.ray_nodes import RAY, RayNodes

HEAD, NODES = "10.9.0.1", ("10.9.0.2", "10.9.0.3")


def ip(commands, prefix=()):
    subprocess.run([*prefix, "ip", "-batch", "-"], input=commands.replace("; ", "\n"), text=True, check=True)


def add_namespace(cluster, address):
    """Create a network namespace with this address on the bridge. Returns the prefix that runs a command in it."""
    anchor = cluster.enter_context(subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE))
    cluster.callback(anchor.kill)
    wait_for(lambda: psutil.Process(anchor.pid).name() == "cat")
    inside = ("nsenter", "--target", str(anchor.pid), "--net")
    ip(f"link add to{address[-1]} type veth peer name wire netns {anchor.pid}; link set to{address[-1]} master hub up")
    ip(f"link set lo up; address add {address}/24 dev wire; link set wire up", inside)
    return inside


def worker_nodes(client):
    return sorted(worker["node"] for worker in workers(client).values())


def main(model):
    assert list(psutil.net_if_stats()) == ["lo"] or not any(nic.isup for nic in psutil.net_if_stats().values())
    ip(f"link set lo up; link add hub type bridge; address add {HEAD}/24 dev hub; link set hub up")
    with RayNodes(HEAD) as cluster:
        insides = [add_namespace(cluster, address) for address in NODES]
        cluster.env = with_faults(cluster.env) | {"RAY_gcs_rpc_server_reconnect_timeout_s": "20"}
        head = cluster.start_head(f"--node-ip-address={HEAD}", "--num-cpus=0", "--include-dashboard=false")
        for address, inside in zip(NODES, insides, strict=True):
            cluster.add_node(f"--node-ip-address={address}", "--num-cpus=1", prefix=inside)
        flags = ("--ray-address", cluster.address, "--workers", 2, "--worker-timeout", 5, "--kv-max-tokens", 4096)
        with Server(model, *flags, env=cluster.env) as server, closing(Client(server.address)) as client:
            assert worker_nodes(client) == list(NODES)
            controllers_stay_beside_the_server(client)
            cut_off_and_return(client)
            drain(cluster, client)
            pids = [psutil.Process(worker["pid"]) for worker in workers(client).values() if worker["state"] == "ready"]
            cluster.kill(head)
            assert server.process.wait(120) != 0
            wait_for(lambda: not any(map(is_alive, pids)))


def controllers_stay_beside_the_server(client):
    for epoch in range(1, 4):
        controller = fresh_status(client)["controller"]
        assert controller["node"] == HEAD
        psutil.Process(controller["pid"]).kill()
        wait_for(lambda epoch=epoch: fresh_status(client)["controller"]["epoch"] == epoch)
    assert_index_is_true(client)


def cut_off_and_return(client):
    [lost] = [worker for worker in workers(client).values() if worker["node"] == NODES[0]]
    zombie = psutil.Process(lost["pid"])
    with unaffected_streams(client):
        ip("link set to2 down")
        wait_for(lambda: workers(client)[1 - lost["rank"]]["running"] == 6)
        assert is_alive(zombie)  # it still holds its three streams, and will go on with them too
        ip("link set to2 up")
    assert "cut off" in workers(client)[lost["rank"]]["last_failure"]
    wait_until_ready(client)
    assert (worker_nodes(client), workers(client)[lost["rank"]]["epoch"]) == (list(NODES), 1)
    wait_for(lambda: not is_alive(zombie))
    assert_index_is_true(client)


def drain(cluster, client):
    [leaving] = [worker for worker in workers(client).values() if worker["node"] == NODES[1]]
    raylet = psutil.Process(leaving["pid"]).parent().cmdline()
    [node_id] = [flag.partition("=")[2] for flag in raylet if flag.startswith("--node_id=")]
    reason = ("--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "test")
    failovers = client.status()["failovers"]
    with unaffected_streams(client):
        subprocess.run(
            [RAY, "drain-node", "--address", cluster.address, "--node-id", node_id, *reason],
            env=cluster.env,
            check=True,
        )
        wait_for(lambda: workers(client)[1 - leaving["rank"]]["running"] == 6)
    assert "is draining" in workers(client)[leaving["rank"]]["last_failure"]
    assert client.status()["failovers"] == failovers


if __name__ == "__main__":
    main(sys.argv[1])
