"""deploy/'s replicated recipe on two Ray nodes, each in a network namespace with no route out.

Run it in a new namespace, with a model.
"""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil

from shoal import Client, SamplingParams
from tests.cluster.supervision.streams import wait_until_ready, workers
from tests.cluster.supervision.three_nodes import HEAD, NODES, add_namespace, ip
from tests.processes import Server, is_alive, shoal, wait_for
from tests.ray_nodes import RayNodes

DEPLOY = Path(__file__).parents[3] / "deploy"
PROMPT, PARAMS = "Hello " * 20, SamplingParams(seed=1, max_tokens=20, ignore_eos=True, logprobs=1)


def add_machine(nodes, address):
    """As `add_namespace`, with process ids of its own too, since a Ray driver finds its node among the processes.

    Also returns the first of those processes, whose death ends them all.
    """
    unshare = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "cat")
    anchor = nodes.enter_context(psutil.Popen([*add_namespace(nodes, address), *unshare], stdin=subprocess.PIPE))
    nodes.callback(nodes.kill, anchor)
    [init] = wait_for(lambda: [child for child in anchor.children() if child.name() == "cat"])
    return ("nsenter", "--target", str(init.pid), "--net", "--pid", "--mount", "--wd"), init


def main(model):
    assert not any(nic.isup for nic in psutil.net_if_stats().values())
    ip(f"link set lo up; link add hub type bridge; address add {HEAD}/24 dev hub; link set hub up")
    with RayNodes(HEAD) as nodes:
        inside, init = add_machine(nodes, NODES[0])
        nodes.env |= {"SHOAL_API_KEY": "key", "SHOAL_ADMIN_KEY": "admin", "RAY_ADDRESS": nodes.address}
        head = (f"--port={nodes.address.split(':')[1]}", f"--temp-dir={nodes.home}/t", "--include-dashboard=false")
        nodes.start("head", *head, f"--node-ip-address={HEAD}", "--num-cpus=1", command=[DEPLOY / "start-node"])
        node = (nodes.address, f"--node-ip-address={NODES[0]}", "--num-cpus=0", "--dashboard-agent-listen-port=0")
        nodes.start(*node, command=[*inside, DEPLOY / "start-node"])

        # The command that starts the cluster runs on the node that is then lost.
        flags = ("--config", DEPLOY / "replicated.yaml", "--kv-max-tokens", 4096, "--worker-timeout", 8)
        with (
            Server(model, *flags, prefix=inside, env=nodes.env) as first,
            Server(model, *flags, env=nodes.env) as second,
            closing(Client(first.address.replace("0.0.0.0", NODES[0]), api_key="key")) as there,
            closing(Client(second.address.replace("0.0.0.0", HEAD), api_key="admin")) as here,
        ):
            assert "already running" in second.log
            status = here.status()
            assert sorted(each["node"] for each in status["front_ends"]) == [HEAD, HEAD, NODES[0], NODES[0]]
            expected = there.generate(PROMPT, PARAMS)

            init.kill()
            first.process.wait(60)
            wait_for(lambda: len(here.status()["front_ends"]) == 2)
            again = here.generate(PROMPT, PARAMS)
            assert again.choices == expected.choices and again.usage.cached_tokens > 100

            # The worker has the cluster's only CPU, so the roll drains it first. The creator's Ray job has ended.
            here.roll(max_num_seqs=5)
            wait_until_ready(here, 1)
            [worker] = workers(here).values()
            assert worker["max_num_seqs"] == 5 and here.generate(PROMPT, PARAMS).choices == expected.choices

            actors = [psutil.Process(each["pid"]) for each in (status["supervisor"], status["controller"], worker)]
            assert shoal("stop", "shoal", env=nodes.env).returncode == 0 and second.process.wait(60) == 0
            wait_for(lambda: not any(map(is_alive, actors)))


if __name__ == "__main__":
    main(sys.argv[1])
