import json
import os
import subprocess
import sys
import tempfile
import uuid
from types import SimpleNamespace

import fsspec
import pytest

from shoal.cli import batch as command
from tests.batch.fake_engine import FakeEngine
from tests.processes import wait_for
from tests.ray_nodes import free_port


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(source, target, monkeypatch, capsys):
    """Runs the command in this process, and returns its summary with the prompts that reached the engine."""

    def run(*flags, engine=None, source=source, target=target):
        engine = engine or FakeEngine()

        def start(cleanup, config):
            run.starts += 1
            return engine

        monkeypatch.setattr(command, "_start_engine", start)
        capsys.readouterr()
        arguments = ["model", "-i", source, "-o", target, "--json", "--max-failed-share", "1", *flags]
        command.batch.main(list(map(str, arguments)), standalone_mode=False)
        return SimpleNamespace(**json.loads(capsys.readouterr().out), asked=engine.asked)

    run.starts = 0
    return run


@pytest.fixture(scope="session")
def s3_env():
    """An S3 server on loopback, and the environment that points a client at it and nowhere else."""
    port = free_port()
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }
    with tempfile.TemporaryFile() as log, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in env.items():
            patch.setenv(name, value)
        program = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        with subprocess.Popen(program, stdout=log, stderr=log) as server:
            try:
                wait_for(lambda: b"Running on" in os.pread(log.fileno(), 1 << 16, 0) or server.poll())
                assert server.poll() is None, os.pread(log.fileno(), 1 << 16, 0)
                yield env
            finally:
                server.kill()


class Bucket:
    def __init__(self):
        self.store = fsspec.filesystem("s3", use_listings_cache=False)
        self.url = f"s3://{uuid.uuid4().hex}"
        self.store.mkdir(self.url)
        self.source, self.target = f"{self.url}/in.jsonl", f"{self.url}/out"

    def contents(self):
        """Every object of the output, by its name."""
        return {path.rpartition("/")[2]: self.store.cat_file(path) for path in self.store.find(self.target)}

    def results(self):
        return b"".join(map(self.store.cat_file, self.store.glob(f"{self.target}/part-*.jsonl")))

    def manifest(self):
        return json.loads(self.store.cat_file(f"{self.target}/manifest.json"))


@pytest.fixture
def bucket(s3_env):
    return Bucket()
