"""The real HTTP server in a thread of the test's process, over a front end whose cluster is a script."""

import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

import httpx
import uvicorn

from shoal.api.frontend import Frontend
from shoal.api.server.admission import Admission
from shoal.api.server.http_responses import with_direct_send
from shoal.api.server.http_server import create_app
from shoal.config import ServerConfig
from tests.api.examples import HELLO
from tests.api.scripted import scripted_frontend
from tests.processes import wait_for

KEY = "made-up-key"
ORIGIN = "https://app.example"
PORT_SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
BODIES = {  # the least that each route needs
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 500},
}


@dataclass
class ScriptedServer:
    url: str
    frontend: Frontend
    admission: Admission
    http: httpx.Client
    requests: list = field(default_factory=list)  # those that reached the cluster

    def play(self, *texts):
        """Make the model answer every request with these texts."""
        self.frontend.supervisor.script = "".join(texts)

    def post(self, path, **body):
        """Send the route's least body with these fields. Unlike httpx's own JSON, it may hold invalid Unicode."""
        return self.http.post(path, content=json.dumps(BODIES.get(path, {}) | body))

    def request_for(self, path, **body):
        """What a worker is given for this body."""
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return self.requests[-1]

    def prompt_for(self, path, **body):
        return self.frontend.tokenizer.decode(self.request_for(path, **body).prompt)

    def events(self, path, **body):
        with self.http.stream("POST", path, json=BODIES[path] | body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            return list(named_events(response))


def named_events(response):
    """The JSON of each server-sent event, whose name must be its type."""
    lines = filter(None, response.iter_lines())
    for name, data in zip(lines, lines, strict=True):
        event = json.loads(data.removeprefix("data: "))
        assert name == f"event: {event['type']}"
        yield event


@contextmanager
def scripted_server(folder):
    frontend = scripted_frontend(folder)
    frontend.model_name, _ = frontend.model_names = ("tiny", "alias")
    config = ServerConfig(api_key=KEY, allowed_origins=[ORIGIN], max_body_size="64KiB", max_queued_requests=0)
    admission = Admission(frontend, config)
    app = with_direct_send(create_app(frontend, config, admission))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_for(lambda: server.started)
        with httpx.Client(base_url=url, headers={"x-api-key": KEY, "content-type": "application/json"}) as http:
            running, submit = ScriptedServer(url, frontend, admission, http), frontend.supervisor.submit

            def record_and_submit(request, receiver):
                running.requests.append(request)
                return submit(request, receiver)

            frontend.supervisor.submit = record_and_submit
            yield running
        server.should_exit = True
        thread.join()
