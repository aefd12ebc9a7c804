"""The hit rate of `shoal batch` with and without sorting by prefix, on rows whose prefixes do not all fit the cache."""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from tiny_server import write_model

ROWS, PREFIXES, PREFIX_TOKENS, OWN_TOKENS = 512, 32, 500, 20
FLAGS = "--load-format dummy --kv-max-tokens 8192 --json"


def write_rows(path: Path) -> None:
    """Write rows that cycle through the prefixes, so that a prefix is evicted before its next row in the file."""
    rng, vocabulary = random.Random(0), range(1000, 30_000)
    prefixes = [rng.choices(vocabulary, k=PREFIX_TOKENS) for _ in range(PREFIXES)]
    with path.open("w") as file:
        for number in range(ROWS):
            body = {"prompt": prefixes[number % PREFIXES] + rng.choices(vocabulary, k=OWN_TOKENS), "max_tokens": 1}
            row = {"custom_id": str(number), "method": "POST", "url": "/v1/completions", "body": body}
            print(json.dumps(row), file=file)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model, source = write_model(Path(folder, "model")), Path(folder, "rows.jsonl")
        write_rows(source)
        for name, flags in (("sorted", []), ("unsorted", ["--window", "1"])):
            files = ["-i", str(source), "-o", str(Path(folder, f"{name}.jsonl"))]
            command = [sys.executable, "-m", "shoal", "batch", str(model), *FLAGS.split(), *flags, *files]
            summary = json.loads(subprocess.check_output(command).splitlines()[-1])
            print(f"{name}: {summary['cached_tokens'] / summary['prompt_tokens']:.0%} of the prompt tokens were cached")


if __name__ == "__main__":
    main()
