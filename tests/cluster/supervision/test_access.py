"""A server with keys and TLS, from its start to SIGTERM."""

import os
import signal
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from shoal import AccessError, Client, ConfigError, EngineError, SamplingParams
from shoal.api.protobufs import SERVICE
from shoal.api.server.listeners import check_before_loading
from shoal.config import EngineConfig, ServerConfig
from tests.cluster.supervision.streams import holding, with_faults
from tests.processes import Server, is_alive, shoal, total, wait_for


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=shoal -keyout key.pem -out cert.pem"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True)
    return folder / "cert.pem"


@pytest.fixture(scope="module")
def server(tiny, certificate):
    tls = ("--ssl-certfile", certificate, "--ssl-keyfile", certificate.with_name("key.pem"))
    env = with_faults() | {"SHOAL_API_KEY": "user-key"}
    with Server(tiny, "--admin-key", "admin-key", "--drain-timeout", 6, *tls, env=env) as running:
        yield running


@pytest.fixture
def http(server, certificate):
    with httpx.Client(base_url=server.url, verify=ssl.create_default_context(cafile=certificate)) as connected:
        yield connected


@pytest.mark.slow
def test_every_route_but_health_needs_the_key(http):
    paths = http.get("/openapi.json", headers={"Authorization": "Bearer user-key"}).json()["paths"]
    routes = {(method, path) for path in paths for method in paths[path]}
    assert len(routes) > 9
    for method, path in routes | {("get", path) for path in ("/", "/metrics", "/openapi.json", "/health/../status")}:
        for header in ("", "Bearer user-ke", "user-key", "Basic !", "Bearer é".encode()):
            status = http.request(method, path, headers={"Authorization": header}).status_code
            assert status == (200 if path in ("/health", "/ready") else 401), path
    assert http.get("/", auth=("anyone", "user-key")).status_code == 200
    assert http.get("/status", headers={"Authorization": "bearer admin-key"}).status_code == 200


@pytest.mark.slow
def test_every_rpc_but_health_needs_the_key(server, certificate):
    with grpc.secure_channel(server.address, grpc.ssl_channel_credentials(certificate.read_bytes())) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert answer.status == answer.SERVING
        names = [f"/{SERVICE.full_name}/{method.name}" for method in SERVICE.methods]
        for name in [*names, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]:
            with pytest.raises(grpc.RpcError) as refusal:
                next(channel.unary_stream(name)(b"", metadata=[("authorization", "Bearer wrong")]))
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.slow
def test_scaling_and_events_need_the_admin_key(server, certificate):
    with Client(server.address, api_key="user-key", tls=certificate) as user:
        assert user.generate("a", SamplingParams(max_tokens=1)).token_ids
        for forbidden in (lambda: user.scale(2), lambda: next(user.events())):
            with pytest.raises(AccessError, match="admin key"):
                forbidden()
    with Client(server.address, api_key="admin-key", tls=certificate) as admin:
        assert next(admin.events())["data"]["type"] == "created"
    command = ("scale", 1, "--address", server.address, "--ssl-ca-certs", certificate)
    assert shoal(*command, env=os.environ | {"SHOAL_ADMIN_KEY": "admin-key"}).returncode == 0


@pytest.mark.slow
def test_neither_http_nor_grpc_answers_without_tls(server):
    with Client(server.address, api_key="user-key") as plain, pytest.raises(EngineError):
        plain.status()
    with pytest.raises(httpx.TransportError):
        httpx.get(server.url.replace("https", "http") + "/health")


def test_unsafe_or_bad_access_settings_are_reported_before_the_model_loads(caplog, certificate):
    def check(**settings):
        caplog.clear()
        check_before_loading(EngineConfig(model="m"), ServerConfig(port=0, grpc_port=0, **settings))
        return caplog.text

    assert "Set --api-key" in check(host="0.0.0.0")
    assert check(host="0.0.0.0", api_key="k") == check(host="localhost") == ""
    with pytest.raises(ConfigError, match="must be a PEM certificate and its key"):
        check(ssl_certfile=str(certificate))
    with pytest.raises(ConfigError, match=r"^a key must be printable ASCII text without spaces$"):
        check(api_key="my secret")


@pytest.mark.slow
def test_sigterm_drains_requests_until_the_drain_timeout(server, certificate, http):
    processes = server.descendants()
    with Client(server.address, api_key="user-key", tls=certificate) as client, ThreadPoolExecutor(2) as threads:

        def start(salt):
            return threads.submit(client.generate, "a", SamplingParams(max_tokens=40, ignore_eos=True, cache_salt=salt))

        with holding() as for_ever:
            endless = start(for_ever)
            with holding() as salt:
                ending = start(salt)
                wait_for(lambda: total(client, "running") == 2)
                server.process.send_signal(signal.SIGTERM)
                wait_for(lambda: http.get("/ready").status_code == 503)
                assert http.get("/health").status_code == 200
                with pytest.raises(EngineError, match="shutting down"):
                    client.generate("a")
            assert len(ending.result().token_ids) == 40
            with pytest.raises(EngineError, match="has stopped"):
                endless.result()
    assert server.process.wait(60) == 0
    wait_for(lambda: not any(map(is_alive, processes)))
    assert "Traceback" not in server.log and "user-key" not in server.log
