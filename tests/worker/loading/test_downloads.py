"""Downloads from a mock hub on loopback, which drops connections when it is told to."""

import json
import os
import subprocess
import sys
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

COMMIT = "c" * 40
FILES = {"config.json": b"{}", "tokenizer.json": b"{ }", "model.safetensors": bytes(100_000)}
# The hub's client reads its settings when it is imported, so it needs a process. It waits for none of its retries.
FETCH = """
import sys, time
from contextlib import nullcontext
from shoal.errors import ConfigError
from shoal.worker.loading.checkpoint import Checkpoint
from tests.disk_faults import unwritable
time.sleep = lambda seconds: None
try:
    with unwritable(sys.argv[1]) if sys.argv[1:] else nullcontext():
        print(Checkpoint.pin("some/model", None).weight_files()[0].stat().st_size)
except ConfigError as error:
    sys.exit(str(error))
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.partition("?")[0].rpartition("/")[2]
        if "/tree/" in self.path:
            listing = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in FILES.items()]
            body = json.dumps(listing).encode()
        elif self.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "some/model", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            body = FILES[name]
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return name, body

    def do_GET(self):
        name, body = self.do_HEAD()
        self.server.asked.append(name)
        self.wfile.write(body[: len(body) // 2] if name == self.server.drops else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.drops, server.asked = None, []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
    env |= {"HF_HUB_DISABLE_TELEMETRY": "1"}

    def fetch(is_read_only=False):
        command = [sys.executable, "-c", FETCH, *[tmp_path] * is_read_only]
        return subprocess.run(command, env=env, cwd=Path(__file__).parents[3], capture_output=True, text=True)

    return fetch


def test_a_dropped_download_gives_one_line_and_the_next_try_fetches_only_what_is_missing(hub, fetch):
    hub.drops = "model.safetensors"
    [line] = fetch().stderr.splitlines()
    assert line.startswith("cannot load model 'some/model': its download failed (peer closed connection")
    assert hub.drops in hub.asked
    hub.drops, hub.asked = None, []
    assert fetch().stdout == "100000\n" and set(hub.asked) & set(FILES) == {"model.safetensors"}


def test_a_read_only_hub_cache_is_named_unless_it_has_the_model(fetch):
    assert "the hub's cache cannot be written" in fetch(is_read_only=True).stderr.splitlines()[-1]
    assert fetch().stdout == fetch(is_read_only=True).stdout == "100000\n"
