"""SIGTERM, while answers that are already finished are on their way to slow clients."""

import signal
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from shoal import Client, EngineError
from shoal.api.proto import inference_pb2 as pb
from shoal.api.protobufs import SERVICE
from tests.processes import Server

TEXT = "魚 " * 300_000  # a token for each byte: more than a socket buffers, or a gRPC client takes unasked


@pytest.fixture
def certificate(tmp_path):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=shoal -keyout key.pem -out cert.pem"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    return tmp_path / "cert.pem"


class SlowLink:
    """A relay for one connection. It passes on the first 50 kB of the answer, and the rest only after `resume`."""

    def __init__(self, cleanup, address):
        self.is_holding, self.resume = threading.Event(), threading.Event()
        self._listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._upstream = cleanup.enter_context(socket.socket())
        self._upstream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        self._upstream.connect(("127.0.0.1", int(address.rpartition(":")[2])))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        cleanup.callback(self.resume.set)
        threading.Thread(target=self._relay, daemon=True).start()

    def _relay(self):
        with self._listener.accept()[0] as client, suppress(OSError):
            threading.Thread(target=self._relay_requests, args=(client,), daemon=True).start()
            passed = 0
            while data := self._upstream.recv(1 << 14):
                client.sendall(data)
                if (passed := passed + len(data)) > 50_000:
                    self.is_holding.set()
                    self.resume.wait()
            client.shutdown(socket.SHUT_RDWR)

    def _relay_requests(self, client):
        with suppress(OSError):
            while data := client.recv(1 << 16):
                self._upstream.sendall(data)


def tokenize_over_http(address, certificate):
    body, trust = {"prompt": TEXT, "return_token_strs": True}, ssl.create_default_context(cafile=certificate)
    return httpx.post(f"https://{address}/tokenize", json=body, verify=trust).json()["tokens"]


def tokenize_over_grpc(address, certificate):
    options = [("grpc.http2.bdp_probe", 0)]  # its flow-control window stays small
    with grpc.secure_channel(address, grpc.ssl_channel_credentials(certificate.read_bytes()), options) as channel:
        answer = channel.unary_unary(f"/{SERVICE.full_name}/Tokenize")(
            pb.TokenizeRequest(text=TEXT).SerializeToString()
        )
    return pb.TokenizeResponse.FromString(answer).token_ids


@pytest.mark.slow
@pytest.mark.parametrize(("tokenize", "place"), [(tokenize_over_http, "url"), (tokenize_over_grpc, "address")])
def test_sigterm_waits_for_a_finished_answer_to_be_read_but_for_no_idle_client(tiny, certificate, tokenize, place):
    tls = ("--ssl-certfile", certificate, "--ssl-keyfile", certificate.with_name("key.pem"))
    with Server(tiny, "--drain-timeout", 3600, *tls) as server, ThreadPoolExecutor(1) as thread, ExitStack() as cleanup:
        idle = cleanup.enter_context(httpx.Client(verify=ssl.create_default_context(cafile=certificate)))
        credentials = grpc.ssl_channel_credentials(certificate.read_bytes())
        channel = cleanup.enter_context(grpc.secure_channel(server.address, credentials))
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        next(watch)
        events = cleanup.enter_context(Client(server.address, tls=certificate)).events()
        next(events)

        link = SlowLink(cleanup, getattr(server, place))
        answer = thread.submit(tokenize, link.address, certificate)
        assert link.is_holding.wait(120)
        assert idle.get(f"{server.url}/health").status_code == 200  # this connection stays open
        server.process.send_signal(signal.SIGTERM)
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        with suppress(subprocess.TimeoutExpired):
            server.process.wait(3)  # a server that did not wait for its client would cut it off after one second
        link.resume.set()
        assert len(answer.result()) == 1 + len(TEXT.encode())
        assert server.process.wait(120) == 0 and "Traceback" not in server.log
        with pytest.raises(EngineError, match="shutting down"):
            list(events)
