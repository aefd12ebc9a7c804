"""Faults for the workers of a server that has this folder on its PYTHONPATH. A request asks for one by its salt.

hold:N:FILE   make no more than N tokens while the file exists
raise, segfault     in any step that would sample its third token
nan           write NaN into its blocks
busy:SECONDS  compute for so long in its first step

With ALWAYS_DRAFT in its environment, a worker speculates whatever its settings say, and drafts at every step.
With HOLD_START, which names a file, a new worker does not start while that file exists.
"""

import ctypes
import os
import sys
import time
from dataclasses import replace
from functools import wraps
from importlib.machinery import PathFinder

HELD_AT = 20
ALWAYS_DRAFT = "SHOAL_TEST_ALWAYS_DRAFT"
HOLD_START = "SHOAL_TEST_HOLD_START"


def _patch_scheduler(module):
    schedulable, fit_draft = module.Sequence.num_schedulable_tokens.fget, module.Scheduler._fit_draft

    def limit(sequence):
        fault, *arguments = (sequence.request.params.cache_salt or "").split(":", 2)
        is_held = fault == "hold" and os.path.exists(arguments[1])
        return sequence.num_prompt_tokens + int(arguments[0]) - 1 if is_held else sequence.max_computed_tokens

    def held_draft(scheduler, sequence, lease, draft_start, budget):
        return fit_draft(scheduler, sequence, lease, draft_start, min(budget, limit(sequence) - draft_start))

    module.Sequence.num_schedulable_tokens = property(lambda sequence: min(schedulable(sequence), limit(sequence)))
    module.Scheduler._fit_draft = held_draft


def _patch_runner(module):
    while os.path.exists(os.environ.get(HOLD_START, "")):
        time.sleep(0.02)
    launch, requests = module.ModelRunner.launch, {}

    @wraps(launch)
    def faulty_launch(runner, step):
        requests.update({join.req_index: join.request for join in step.new_requests})
        for chunk in step.scheduled:
            request = requests[chunk.req_index]
            fault, _, argument = (request.params.cache_salt or "").partition(":")
            fatal = chunk.start < len(request.prompt) + 2 <= chunk.end
            if fault == "raise" and fatal:
                raise MemoryError("out of memory, as asked")
            if fault == "segfault" and fatal:
                ctypes.string_at(0)
            if fault == "nan" and chunk.start:
                runner.storages[0].device_blocks[runner.requests.block_tables[0][chunk.req_index, 0]] = (
                    255  # NaN in every type
                )
            if fault == "busy" and not chunk.start:
                until = time.monotonic() + float(argument)
                while time.monotonic() < until:
                    pass
        return launch(runner, step)

    module.ModelRunner.launch = faulty_launch


def always_draft(module):
    from shoal.worker.scheduling.ngram import NgramProposer

    planner, scheduler_config = module.MemoryPlanner, module.SchedulerConfig

    def planner_with_drafts(config, *others):
        most = config.speculative_tokens or min(4, (config.max_num_batched_tokens or 512) - 1)
        return planner(replace(config, speculative_tokens=most), *others)

    def config_with_drafts(num_speculative_tokens, **others):
        most = num_speculative_tokens or (others["max_tokens_with_drafts"] and 4)
        return scheduler_config(num_speculative_tokens=most, **others)

    def propose(proposer, tokens, propose=NgramProposer.propose):
        return propose(proposer, tokens) or (tokens[-1],) * proposer.max_draft_tokens

    module.MemoryPlanner, module.SchedulerConfig = planner_with_drafts, config_with_drafts
    NgramProposer.propose = propose


class _Patcher:
    @staticmethod
    def find_spec(name, path, target=None):
        patches = {
            "shoal.worker.scheduling.scheduler": _patch_scheduler,
            "shoal.worker.execution.runner": _patch_runner,
        }
        if ALWAYS_DRAFT in os.environ:
            patches["shoal.worker.build"] = always_draft
        if patch := patches.get(name):
            spec = PathFinder.find_spec(name, path)
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), patch(module))
            return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Patcher)
