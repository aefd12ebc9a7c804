"""The README's `ray job submit` command on a real head, stopped halfway and sent again."""

import json
import re
import shlex
import signal
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.batch.fake_engine import ROOT, errors, parse, row, text
from tests.models import REAL_MODEL
from tests.processes import is_alive, wait_for
from tests.ray_nodes import RayNodes, free_port

pytestmark = pytest.mark.slow

ROWS = 600


def make_row(number):
    settings = {"max_tokens": 48, "ignore_eos": True, "seed": number, "return_token_ids": True}
    prompt = f"Topic {number % 3}: {'and so on, ' * 8}{number}"
    if number % 2:
        return row(str(number), prompt, **settings)
    body = {"messages": [{"role": "user", "content": prompt}], **settings}
    return json.dumps({"custom_id": str(number), "method": "POST", "url": "/v1/chat/completions", "body": body})


BAD_ROWS = ["{oops", row("streamed", stream=True), row("hot", temperature=float("nan")), row("other", model="gpt-4")]
INPUT = text(*BAD_ROWS, *map(make_row, range(ROWS)))


class Head(RayNodes):
    """Started by the recipe in deploy/, which also makes the token."""

    def start(self, env):
        del self.env["RAY_AUTH_TOKEN"]
        dashboard_port = free_port()
        self.url = f"http://127.0.0.1:{dashboard_port}"
        self.env |= env | {"RAY_API_SERVER_ADDRESS": self.url}
        self.process = self._run(
            *(ROOT / "deploy/start-node", "head", "--block", "--num-cpus=2", "--num-gpus=0"),
            *(f"--port={self.address.split(':')[1]}", f"--dashboard-port={dashboard_port}"),
            *(f"--dashboard-agent-listen-port={free_port()}", f"--temp-dir={self.home}/t"),
            *("--object-store-memory=100000000", "--min-worker-port=0", "--max-worker-port=0"),
        )

    def send(self, *command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        client = self.enter_context(subprocess.Popen(command, cwd=ROOT, env=self.env, text=True, **pipes))
        self.callback(client.kill)
        return client

    def jobs(self):
        token = (self.home / ".ray/auth_token").read_text().strip()
        request = urllib.request.Request(f"{self.url}/api/jobs/", headers={"Authorization": f"Bearer {token}"})
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    def workers(self):
        living = filter(is_alive, self.process.children(recursive=True))
        return [process for process in living if process.name().startswith("ray::Worker")]


@pytest.fixture(scope="module")
def head(s3_env):
    with Head() as started:
        started.start(s3_env)
        yield started


def readme_command(model, source, target):
    (command,) = re.findall(
        r"^\s*(ray job submit .*shoal batch .*)", (ROOT / "README.md").read_text().replace("\\\n", ""), re.M
    )
    words = shlex.split(command)
    words[words.index(REAL_MODEL)] = str(model)
    words[words.index("-i") + 1], words[words.index("-o") + 1] = str(source), str(target)
    return words


def is_pending(number, process):
    (mask,) = re.findall(r"ShdPnd:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(mask, 16) >> (number - 1) & 1


def stop_once_begun(head, submitter, output, read):
    """The job runs only while nobody looks, or it could be over before `ray job stop` had started."""

    def running_job():
        assert submitter.poll() is None, submitter.stdout.read()
        jobs = (job for job in head.jobs() if job["status"] == "RUNNING" and output in job["entrypoint"])
        return next((job for job in jobs if job["driver_info"]), None)

    def has_begun():
        assert submitter.poll() is None, submitter.stdout.read()
        driver.resume()
        time.sleep(0.1)
        driver.suspend()
        return read().count(b"\n") > len(BAD_ROWS) + 20

    job = wait_for(running_job, 240)
    driver = psutil.Process(int(job["driver_info"]["pid"]))
    assert head.process in driver.parents()
    wait_for(has_begun, 240)
    assert head.workers()
    assert head.send("ray", "job", "stop", "--no-wait", job["submission_id"]).wait() == 0
    wait_for(lambda: is_pending(signal.SIGTERM, driver))
    driver.resume()


def stop_and_resume(head, command, read):
    first = head.send(*command)
    stop_once_begun(head, first, command[command.index("-o") + 1], read)
    printed = first.communicate()[0]
    before = read()
    count = len(parse(before))
    assert len(BAD_ROWS) + 20 < count < len(BAD_ROWS) + ROWS
    assert f"{ROWS + len(BAD_ROWS) - count} left" in printed

    second = head.send(*command)
    printed = second.communicate()[0]
    assert second.returncode == 0, printed
    assert f"{ROWS} succeeded, {len(BAD_ROWS)} failed ({count} from before)" in printed
    assert "is locked" not in printed
    after = read()
    assert after.startswith(before)
    ids = [result["custom_id"] for result in parse(after) if result["custom_id"]]
    assert sorted(ids) == sorted([*map(str, range(ROWS)), "streamed", "hot", "other"])
    statuses = {line: result["response"]["status_code"] for line, result in errors(after).items()}
    assert statuses == {1: 400, 2: 400, 3: 400, 4: 404}
    return {result["custom_id"]: result["response"]["body"] for result in parse(after)}


def test_the_head_requires_its_token(head):
    assert (head.home / ".ray/auth_token").stat().st_mode & 0o777 == 0o600
    assert isinstance(head.jobs(), list)
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{head.url}/api/jobs/")


@pytest.mark.timeout(600)
def test_a_stopped_job_resumes_on_a_file_and_on_s3_with_equal_answers(head, tiny, source, target, bucket):
    source.write_bytes(INPUT)
    bucket.store.pipe_file(bucket.source, INPUT)
    jobs = [
        (readme_command(tiny, source, target), lambda: target.read_bytes() if target.exists() else b""),
        ([*readme_command(tiny, bucket.source, bucket.target), "--part-seconds", "0.1"], bucket.results),
    ]
    threads = ThreadPoolExecutor()  # side by side, since nearly all of their time goes on starting
    head.callback(threads.shutdown, wait=False)
    on_file, on_s3 = threads.map(lambda job: stop_and_resume(head, *job), jobs)
    wait_for(lambda: not head.workers())
    assert bucket.manifest()["complete"] and "_writer.lock" not in bucket.contents()

    for number in range(ROWS):
        body = on_file[str(number)]
        assert body["object"] == ("text_completion" if number % 2 else "chat.completion")
        assert len(body["choices"][0]["token_ids"]) == 48
        assert body["choices"] == on_s3[str(number)]["choices"]
