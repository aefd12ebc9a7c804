"""The gRPC server's keepalive pings."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

from shoal.api.server import grpc_server
from shoal.config import ServerConfig


def test_a_grpc_client_that_goes_silent_is_hung_up_on(monkeypatch):
    monkeypatch.setattr(grpc_server, "KEEPALIVE_MS", 1000)

    async def scene():
        opened, closed = asyncio.Event(), asyncio.Event()

        async def events():
            opened.set()
            try:
                yield await asyncio.Future()
            finally:
                closed.set()

        admission = SimpleNamespace(admit=nullcontext)
        server = grpc_server.GrpcServer(SimpleNamespace(events=events), ServerConfig(), admission, "127.0.0.1:0")
        await server.start()
        with subprocess.Popen(
            [sys.executable, "-m", "shoal", "events", "--address", f"127.0.0.1:{server.port}"]
        ) as reader:
            try:
                await opened.wait()
                await asyncio.sleep(3)
                assert not closed.is_set()
                os.kill(reader.pid, signal.SIGSTOP)
                await asyncio.wait_for(closed.wait(), 30)  # gRPC's own default is two hours
            finally:
                reader.kill()
        await server.stop(0)

    asyncio.run(scene())
