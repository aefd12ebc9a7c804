"""What can be checked of the manifests without a Kubernetes cluster."""

import re
import shlex
import subprocess
from importlib.metadata import version

import kubernetes_validate
import pytest
import ray
import yaml

from shoal import ConfigError
from shoal.cli.main import shoal
from shoal.cluster.runtime.placement import Placement
from shoal.config import EngineConfig, ServerConfig
from tests.batch.fake_engine import ROOT

DEPLOY = ROOT / "deploy"
KUBERNETES = ".".join(version("kubernetes-validate").split(".")[:2])
OBJECTS = [each for path in sorted(DEPLOY.glob("kubernetes/*.yaml")) for each in yaml.safe_load_all(path.read_text())]


def find(kind, name=None):
    (found,) = [each for each in OBJECTS if each["kind"] == kind and name in (None, each["metadata"]["name"])]
    return found["spec"]


def parse_command(words):
    """The options that Shoal's own parser makes of it."""
    assert words[0] == "shoal"
    return shoal.commands[words[1]].make_context(words[1], words[2:]).params


def ray_clusters():
    return [find("RayCluster", "shoal-ray"), find("RayCluster", "shoal-replicated"), find("RayJob")["rayClusterSpec"]]


def test_the_replicated_front_ends_name_their_cluster_and_are_behind_the_service():
    gpus, front_ends = find("RayCluster", "shoal-replicated")["workerGroupSpecs"]
    (container,) = front_ends["template"]["spec"]["containers"]
    options = parse_command(shlex.split(container["args"][0].partition("exec ")[2]))
    assert options["name"] and options["device"] == "cuda" and int(options["workers"]) == gpus["replicas"]
    assert find("Service", "shoal-replicated-api")["selector"] == front_ends["template"]["metadata"]["labels"]


def test_objects_and_pod_templates_fit_the_kubernetes_schemas():
    groups = [group for spec in ray_clusters() for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"])]
    pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}} | group["template"] for group in groups]
    built_in = [each for each in OBJECTS if not each["apiVersion"].startswith("ray.io/")]
    assert (len(built_in), len(pods)) == (4, 7)
    for each in built_in + pods:
        kubernetes_validate.validate(each, KUBERNETES, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(pods[0] | {"spec": pods[0]["spec"] | {"volume": []}}, KUBERNETES, strict=True)


def test_the_deployment_agrees_with_the_server():
    template = find("Deployment")["template"]
    (container,) = template["spec"]["containers"]
    options = parse_command(container["args"])
    assert options["host"] == "0.0.0.0"
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports == {"http": ServerConfig().port, "grpc": ServerConfig().grpc_port}
    assert find("Service", "shoal")["selector"] == template["metadata"]["labels"]
    assert {port["targetPort"] for port in find("Service", "shoal")["ports"]} == set(ports)
    paths = [container[f"{probe}Probe"]["httpGet"]["path"] for probe in ("startup", "liveness", "readiness")]
    assert paths == ["/health", "/health", "/ready"]
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert template["spec"]["terminationGracePeriodSeconds"] > pause + float(options["drain_timeout"])


def test_the_ray_manifests_agree_with_the_image_and_the_runtime_env():
    (ray_version,) = re.findall(r"ARG RAY_VERSION=(\S+)", (DEPLOY / "Dockerfile").read_text())
    for spec in ray_clusters():
        assert (spec["rayVersion"], spec["authOptions"]) == (ray_version, {"mode": "token"})
    job = find("RayJob")
    options = parse_command(shlex.split(job["entrypoint"]))
    assert int(options["workers"]) == job["rayClusterSpec"]["workerGroupSpecs"][0]["replicas"]
    runtime_env = yaml.safe_load((DEPLOY / "runtime-env.yaml").read_text())
    assert yaml.safe_load(job["runtimeEnvYAML"]) == runtime_env
    assert int(runtime_env["env_vars"]["RAY_JOB_STOP_WAIT_TIME_S"]) > ServerConfig().drain_timeout


def test_every_command_in_a_manifest_demands_the_gpu_and_fails_without_one(monkeypatch):
    (container,) = find("Deployment")["template"]["spec"]["containers"]
    for words in (container["args"], shlex.split(find("RayJob")["entrypoint"])):
        assert parse_command(words)["device"] == "cuda"
    for resources in ("cluster_resources", "available_resources"):
        monkeypatch.setattr(ray, resources, lambda: {"CPU": 4})
    with pytest.raises(ConfigError, match="this machine has 0: check that the GPU's driver is found"):
        Placement(EngineConfig(model="m", device="cuda"), None, is_private=True)


def test_the_image_looks_for_the_driver_where_gke_mounts_it():
    (variables,) = re.findall(r"^ENV (.*)", (DEPLOY / "Dockerfile").read_text().replace("\\\n", ""), re.MULTILINE)
    environment = dict(each.split("=") for each in variables.split())
    assert "/usr/local/nvidia/lib64" in environment["LD_LIBRARY_PATH"].split(":")
    assert environment["PATH"].split(":") == ["${PATH}", "/usr/local/nvidia/bin"]


def test_a_node_without_the_heads_token_is_told_where_to_put_it(tmp_path):
    env = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
    node = subprocess.run([DEPLOY / "start-node", "127.0.0.1:1"], env=env, capture_output=True, text=True)
    assert node.returncode == 1 and f"{tmp_path}/.ray/auth_token" in node.stderr


def test_the_script_and_the_image_start_ray_at_the_normal_cpu_priority(tmp_path):
    (tmp_path / "ray").write_text('#!/bin/sh\necho "$RAY_worker_niceness"')
    (tmp_path / "ray").chmod(0o700)
    env = {"HOME": str(tmp_path), "PATH": f"{tmp_path}:/usr/bin:/bin", "RAY_AUTH_TOKEN": "token"}
    for role in ("head", "127.0.0.1:1"):
        assert subprocess.check_output([DEPLOY / "start-node", role], env=env, text=True) == "0\n"
    assert re.search(r"^ +RAY_worker_niceness=0$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
