"""The command line: its start-up, its client commands, its error messages and its config files."""

import json
import socket
import subprocess
import sys

import pytest

from shoal import ConfigError, SamplingParams
from shoal.cli.flags import read_config_file
from tests.processes import shoal


def test_help_imports_nothing_slow():
    program = "import sys, shoal.cli.main; print({'torch', 'ray', 'transformers', 'grpc', 'numpy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"
    assert "--kv-max-tokens" in shoal("serve", "--help").stdout


def test_generate_as_a_client(server, client):
    flags = ["--address", server.address, "--max-tokens", 9, "--seed", 4, "--ignore-eos"]
    params = SamplingParams(max_tokens=9, seed=4, ignore_eos=True)
    printed = json.loads(shoal("generate", "Hi", *flags, "--json").stdout)
    chat = client.generate([{"role": "user", "content": "Hi"}], params)
    assert (printed["text"], printed["token_ids"], printed["finish_reason"]) == (chat.text, chat.token_ids, "length")
    assert printed["usage"]["completion_tokens"] == 9
    raw = json.loads(shoal("generate", "Hi", *flags, "--raw", "--json").stdout)
    assert raw["token_ids"] == client.generate("Hi", params).token_ids


def test_status(server, client):
    assert json.loads(shoal("status", "--address", server.address, "--json").stdout)["model"] == "tiny"
    assert "cpu, exact" in shoal("status", "--address", server.address).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "m", "Hi", "--temperature", "-1"], "temperature must be a number from 0 to 100, not '-1'"),
        (["generate", "m", "Hi", "--tokens-per-block", "24"], "tokens_per_block must be a power of two"),
        (["generate", "./not/here", "Hi"], "cannot load model './not/here'"),
        (["generate", "Hi", "--address", "127.0.0.1:1", "--workers", "2"], "--workers is the server's to set"),
        (["serve"], "name a MODEL"),
        (["serve", "m", "--config", "nowhere.yaml"], "cannot read nowhere.yaml"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    result = shoal(*arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


@pytest.mark.slow
def test_a_port_that_is_taken_and_one_that_is_not_served(tiny):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert "change --host or --port" in shoal("serve", tiny, "--port", port).stderr
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        assert f"no answer from Shoal's gRPC port at {address}" in shoal("status", "--address", address).stderr


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.yaml", b"max_model_len: 64\nkv_cache_config:\n  max_tokens: 128\n"),
        ("a.YML", b"\xef\xbb\xbf\r\nMax-Model-Len: 64\r\n\r\nkv_cache_config:\r\n  MAX_TOKENS: 128\r\n"),
        ("a.JSON", b'\xef\xbb\xbf{\r\n\t"max_model_len": 64, "kv_cache_config": {"max_tokens": 128}}'),
    ],
)
def test_config_files_as_people_save_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_config_file(str(tmp_path / name)) == {"max_model_len": 64, "kv_cache_config": {"max_tokens": 128}}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"port: 1\nPort: 2", "port is set twice"),
        ("port: 1".encode("utf-16"), "save it as UTF-8"),
        (b"- 1", "must map"),
    ],
)
def test_config_files_that_cannot_be_read(tmp_path, data, message):
    (tmp_path / "a.yaml").write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        read_config_file(str(tmp_path / "a.yaml"))


def test_a_null_key_in_a_file_keeps_the_key_from_the_environment(monkeypatch, tmp_path):
    from shoal.cli import main as cli

    started = []
    monkeypatch.setattr("shoal.api.server.serve.serve", lambda _, server: started.append(server))
    monkeypatch.setenv("SHOAL_API_KEY", "secret")
    (tmp_path / "c.yaml").write_text("api_key:")
    cli.shoal(["serve", "m", "--config", str(tmp_path / "c.yaml")], standalone_mode=False)
    assert started[0].api_key == "secret"
