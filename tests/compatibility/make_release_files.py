"""Writes the generated files in release/. Run it with the Python of the release, as README.md describes."""

import json
import os
import pickle
import runpy
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import fsspec

from shoal import KvCacheConfig
from shoal.api.cli import shoal as command_line
from tests.models import save_model

RELEASE = Path(__file__).with_name("release")
SHORT_ROWS = 3


def make_model():
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    save_model(RELEASE / "model", **shape, tie_word_embeddings=True, initializer_range=0.4)
    tokenizer = RELEASE / "model" / "tokenizer.json"
    tokenizer.write_text(json.dumps(json.loads(tokenizer.read_text())) + "\n")  # on one line


def make_cache_configs():
    config = KvCacheConfig(tokens_per_block=16, host_cache_size="1GiB", max_attention_window=[64, 128], dtype="fp8")
    (RELEASE / "kv_cache_config.msgpack").write_bytes(config.to_bytes())
    (RELEASE / "kv_cache_config.pickle").write_bytes(pickle.dumps(config))


def make_requests():
    """Three rows that end at once, one of them in an error, and then two that take long enough to interrupt."""
    long = {"max_tokens": 1500, "logit_bias": {ord("a"): 100}}
    bodies = {
        "completion": {"prompt": "Fish", "max_tokens": 4},
        "chat": {"messages": [{"role": "user", "content": "Grüß dich"}], "max_tokens": 4},
        "bad": {"prompt": "Fish", "max_tokens": -1},
        "long-1": {"prompt": "One", **long},
        "long-2": {"prompt": "Two", **long},
    }
    with (RELEASE / "requests.jsonl").open("w") as file:
        for name, body in bodies.items():
            url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
            body = {"model": "fish", "temperature": 0, **body}
            print(json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}), file=file)


def run_half_a_batch(output, result_files):
    """Runs `shoal batch`, and sends it SIGTERM once the short rows' results are in the files that match the glob."""

    def stop_half_way():
        while sum(file.fs.cat_file(file.path).count(b"\n") for file in fsspec.open_files(result_files)) < SHORT_ROWS:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_half_way, daemon=True).start()
    files = [RELEASE / "model", "--config", RELEASE / "config.yaml", "-i", RELEASE / "requests.jsonl", "-o", output]
    arguments = ["batch", *map(str, files), "--max-num-seqs", "1", "--window", "1", "--part-seconds", "0.1"]
    with suppress(SystemExit):
        command_line.main(arguments)


if __name__ == "__main__":
    make_model()
    make_cache_configs()
    make_requests()
    answers = runpy.run_path(str(RELEASE / "program.py"))["main"](RELEASE / "model")
    (RELEASE / "answers.json").write_text(json.dumps(answers) + "\n")
    run_half_a_batch(RELEASE / "results.jsonl", f"{RELEASE}/results*.jsonl")
    run_half_a_batch("memory://parts", "memory://parts/part-*")
    fsspec.filesystem("memory").get("/parts", str(RELEASE / "parts"), recursive=True)
