"""A server for benchmarks of everything but the model: SmolLM2's tokenizer on two narrow layers of dummy weights."""

import json
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from shoal.worker.loading.checkpoint import Checkpoint

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


def write_model(folder: Path, **shape: int) -> Path:
    source = Checkpoint.pin(TOKENIZER, None).folder()
    folder.mkdir(exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source / name, folder)
    config = json.loads((source / "config.json").read_text()) | SHAPE | {"num_key_value_heads": 2} | shape
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@dataclass
class TinyServer:
    process: psutil.Popen
    log: Path
    url: str  # for HTTP
    address: str  # for gRPC


@contextmanager
def serving(model: Path, flags: str, device: str = "cpu") -> Iterator[TinyServer]:
    """Run `shoal serve` on free ports, with dummy weights."""
    flags = f"--load-format dummy --device {device} --port 0 --grpc-port 0 {flags}"
    with tempfile.NamedTemporaryFile() as output:
        log = Path(output.name)
        process = psutil.Popen([sys.executable, "-m", "shoal", "serve", model, *flags.split()], stderr=output)
        try:
            while not (found := re.search(r"HTTP on (\S+), gRPC on (\S+)\n", log.read_text())):
                assert process.poll() is None
                time.sleep(0.2)
            yield TinyServer(process, log, *found.groups())
        except BaseException:
            print(log.read_text(), file=sys.stderr)
            raise
        finally:
            if process.poll() is None:
                process.send_signal(signal.SIGINT)
            process.wait()
