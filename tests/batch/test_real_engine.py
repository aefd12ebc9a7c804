"""`shoal batch` on the real engine. The other quick tests of this folder use a fake one."""

import json

from shoal.cli.batch import batch
from tests.batch.fake_engine import errors, parse, row, text


def test_rows_take_the_openai_routes(shared_ray, tiny, source, target):
    settings = {"max_tokens": 4, "ignore_eos": True}
    body = {"messages": [{"role": "user", "content": "Hi"}], **settings}
    chat = json.dumps({"custom_id": "chat", "method": "POST", "url": "/v1/chat/completions", "body": body})
    source.write_bytes(text(row("text", n=2, **settings), chat, row("streamed", stream=True), row("other", model="x")))
    arguments = [tiny, "-i", source, "-o", target, "--max-failed-share", 0.5, "--kv-max-tokens", 1024]
    batch.main([*map(str, arguments), "--device", "cpu"], standalone_mode=False)

    bodies = {result["custom_id"]: result["response"]["body"] for result in parse(target.read_bytes())}
    assert (bodies["text"]["object"], bodies["text"]["usage"]["completion_tokens"]) == ("text_completion", 8)
    assert (bodies["chat"]["object"], bodies["chat"]["usage"]["completion_tokens"]) == ("chat.completion", 4)
    statuses = {line: result["response"]["status_code"] for line, result in errors(target.read_bytes()).items()}
    assert statuses == {3: 400, 4: 404}
