"""A program that holds an `Engine`, and prints what changed in its own process. Arguments: a model, and settings."""

import faulthandler
import gc
import json
import logging
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import aiohttp.web  # noqa: F401
import numpy as np
import psutil
import torch
import transformers

from shoal import Engine, SamplingParams

transformers.TokenizersBackend  # noqa: B018 (what merely importing a library changes is not counted)
LOGGERS = [logging.getLogger(name) for name in ("", "ray", "shoal", "transformers")]
_C_HANDLERS = (signal.SIGTERM, signal.SIGINT, signal.SIGSEGV, signal.SIGABRT, signal.SIGPIPE, signal.SIGCHLD)


def state():
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    inherited = subprocess.check_output(["env", "-0"]).decode(errors="replace").split("\0")
    return {
        **{f"variable {name}": value for name, value in os.environ.items()},
        **{f"inherited {line.partition('=')[0]}": line for line in inherited},
        **{f"handler of {number!r}": signal.getsignal(number) for number in signal.valid_signals()},
        **{
            f"{key} of {each!r}": int(status[key], 16) >> (each - 1) & 1
            for key in ("SigCgt", "SigIgn")
            for each in _C_HANDLERS
        },
        **{name: resource.getrlimit(getattr(resource, name)) for name in dir(resource) if name.startswith("RLIMIT_")},
        **{
            f"logger {log.name}": (log.level, log.propagate, [(h, h.formatter) for h in log.handlers])
            for log in LOGGERS
        },
        "random": random.getstate(),
        "numpy's random": np.random.get_state()[1].tolist(),
        "torch's random": torch.get_rng_state().tolist(),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "faulthandler": faulthandler.is_enabled(),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "hooks": (sys.excepthook, threading.excepthook, sys.stdout, sys.stderr, print),
        "warnings": list(warnings.filters),
        "sys": (list(sys.path), sys.getswitchinterval(), sys.getrecursionlimit()),
        "process": (os.getcwd(), status["Umask"], os.nice(0), os.sched_getaffinity(0), psutil.Process().cmdline()),
    }


def main(model, settings):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    before, variables, changed, is_done = state(), dict(os.environ), set(), threading.Event()

    def compare():
        now = state()
        changed.update(name for name in before | now if before.get(name) != now.get(name))

    def watch_variables():  # another thread must not see even a brief change
        while not is_done.wait(0.005):
            changed.update(f"variable {name}, briefly" for name, _ in variables.items() ^ os.environ.copy().items())

    threading.Thread(target=watch_variables, daemon=True).start()
    with Engine(model, **json.loads(settings)) as engine:
        tokens = engine.generate([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=3, ignore_eos=True))
        engine.update_weights(model)
        compare()
    compare()
    is_done.set()
    print(json.dumps({"tokens": len(tokens.token_ids), "changed": sorted(changed)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
