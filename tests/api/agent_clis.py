"""Runs the real Codex CLI and Claude Code through a two-turn tool loop against Shoal, with a scripted model.

    npm install --prefix /tmp/clis @openai/codex @anthropic-ai/claude-code
    python -m tests.api.agent_clis /tmp/clis/node_modules/.bin

The test suite does not run it. It needs Linux, with `unshare` and `ip`. The server and the clients run in a new network
namespace that has only loopback. Each client gets an empty home folder, a clean environment and a made-up key.

The model first calls a tool that reads a file. It gives its answer only once that file's text is in its prompt.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.processes import Server

KEY = "made-up-key"
MODEL = "scripted"
MAX_MODEL_LEN = 262_144  # a token is a byte, and the clients' prompts are long
FILE_TEXT = "High water at 12:40"
ANSWER = "The tide turns at twenty to one."
CODEX_PROMPT, CLAUDE_PROMPT = "Codex, when does the tide turn?", "Claude, when does the tide turn?"
CODEX_CONFIG = """\
model = "{model}"
model_provider = "shoal"
model_context_window = {max_model_len}
check_for_update_on_startup = false

[model_providers.shoal]
name = "Shoal"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "SHOAL_API_KEY"

[analytics]
enabled = false

[feedback]
enabled = false
"""


def enter_loopback_namespace():
    """Start this script again in a network namespace of its own, unless it is there already."""
    if os.environ.get("SHOAL_AGENT_CLIS_ISOLATED"):
        if (interfaces := [name for _, name in socket.if_nameindex()]) != ["lo"]:
            sys.exit(f"the network namespace has more than loopback: {interfaces}")
        return
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    script = [sys.executable, "-m", __spec__.name, *sys.argv[1:]]
    command = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *script]
    os.execvpe("unshare", command, os.environ | {"SHOAL_AGENT_CLIS_ISOLATED": "1"})


class Client:
    """A command-line client with an empty home folder, and no environment variables but those in `env`."""

    def __init__(self, program, folder, project):
        self.home = folder / program.name
        self.home.mkdir()
        self.env = {"HOME": self.home, "PATH": f"{Path(shutil.which('node')).parent}:/usr/bin:/bin", "DO_NOT_TRACK": 1}
        self._program = program
        self._project = project

    def run(self, *arguments):
        command = ["env", "-i", *(f"{name}={value}" for name, value in self.env.items()), self._program, *arguments]
        done = subprocess.run(
            command, cwd=self._project, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600
        )
        if done.returncode:
            sys.exit(f"{self._program.name} failed with status {done.returncode}:\n{done.stdout}\n{done.stderr}")
        return done.stdout.strip()


def run_codex(client, url):
    """Codex's answer, and the (prompt, cached) tokens of each turn as it recorded them."""
    (client.home / ".codex").mkdir()
    config = CODEX_CONFIG.format(model=MODEL, max_model_len=MAX_MODEL_LEN, url=url)
    (client.home / ".codex/config.toml").write_text(config)
    client.env["SHOAL_API_KEY"] = KEY
    answer = client.run("exec", "--skip-git-repo-check", CODEX_PROMPT)
    [session] = (client.home / ".codex/sessions").rglob("*.jsonl")
    events = [json.loads(line).get("payload", {}) for line in session.read_text().splitlines()]
    usages = [event["info"]["last_token_usage"] for event in events if event.get("type") == "token_count"]
    return answer, [(usage["input_tokens"], usage["cached_input_tokens"]) for usage in usages]


def run_claude_code(client, url):
    """Claude Code's answer, and the (prompt, cached) tokens of each turn as it recorded them."""
    client.env |= {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "ANTHROPIC_MODEL": MODEL,
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": MODEL for size in ("HAIKU", "SONNET", "OPUS")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": MAX_MODEL_LEN,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
        "DISABLE_TELEMETRY": 1,
        "DISABLE_ERROR_REPORTING": 1,
        "DISABLE_AUTOUPDATER": 1,
    }
    answer = client.run("--print", CLAUDE_PROMPT)
    [session] = (client.home / ".claude/projects").rglob("*.jsonl")
    entries = [json.loads(line) for line in session.read_text().splitlines()]
    usages = {each["message"]["id"]: each["message"]["usage"] for each in entries if each["type"] == "assistant"}
    counts = [(usage["input_tokens"], usage["cache_read_input_tokens"]) for usage in usages.values()]
    return answer, [(uncached + cached, cached) for uncached, cached in counts]


def save_model(folder, file):
    from tests.api.scripted_model import call, save_scripted_model, thought

    script = {
        CODEX_PROMPT: [thought("A command will show it."), call("exec_command", cmd=f"cat {file}")],
        CLAUDE_PROMPT: [thought("I should read the table."), call("Read", file_path=str(file))],
        FILE_TEXT: [thought("That is the time."), ANSWER],
    }
    return save_scripted_model(folder, script, MAX_MODEL_LEN)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", type=Path, help="the folder with the codex and claude commands")
    programs = parser.parse_args().programs.absolute()
    enter_loopback_namespace()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (project := folder / "project").mkdir()
        (project / "tides.txt").write_text(FILE_TEXT + "\n")
        model = save_model(folder / "model", project / "tides.txt")
        flags = ["--served-model-name", MODEL, "--api-key", KEY, "--kv-max-tokens", 2 * MAX_MODEL_LEN]
        with Server(model, *flags) as server:
            for program, run in (("codex", run_codex), ("claude", run_claude_code)):
                client = Client(programs / program, folder, project)
                answer, turns = run(client, server.url)
                print(f"{client.run('--version')}: {answer!r}; (prompt, cached) tokens by turn: {turns}", flush=True)
                assert answer == ANSWER
                (first_prompt, _), (_, second_cached) = turns
                assert second_cached >= first_prompt


if __name__ == "__main__":
    main()
