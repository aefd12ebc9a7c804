"""An OpenAI server whose answers a test writes."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def chunk(finish_reason=None):
    return {"choices": [{"text": "x", "finish_reason": finish_reason}]}


def whole_answer(body):
    tokens = body["max_tokens"]
    return [*[chunk()] * (tokens - 1), chunk("length"), {"choices": [], "usage": {"completion_tokens": tokens}}]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(*self.server.models)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        answer = self.server.answer(body)
        if isinstance(answer, tuple):
            self._send(*answer)
        else:
            self._send(200, ": a comment\n\n" + "".join(f"data: {json.dumps(each)}\r\n\r\n" for each in answer))

    def _send(self, status, text):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            status, text = 401, '{"error": "Unauthorized"}'
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class FakeServer(ThreadingHTTPServer):
    """`answer(body)` returns a stream's chunks, or a status and a text."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = (200, '{"data": [{"id": "fake", "max_model_len": 2048}]}')
        self.answer = whole_answer
        self.key = None
        self.bodies = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass  # some clients hang up on purpose

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
