"""Runs the start-up check, and turns its first failure into the ConfigError that stops the start."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal.config import EngineConfig
from shoal.errors import ConfigError, ShoalError
from shoal.kernels.device import GpuRuntime
from shoal.kernels.ops import Ops
from shoal.worker.distributed.groups import ProcessGroups, ProcessLostError
from shoal.worker.distributed.parallel_config import SINGLE_PROCESS
from shoal.worker.execution.setup import LoadedModel
from shoal.worker.memory.planner import MemoryPlanner
from shoal.worker.startup_check.calls import CallRecorder, Check, describe_call, intercept
from shoal.worker.startup_check.collectives import check_collectives
from shoal.worker.startup_check.compare import BatchDependenceError, MismatchError, describe_difference
from shoal.worker.startup_check.reference import ChunkedReference
from shoal.worker.startup_check.steps import TrialSteps

_MESSAGE_BYTES = 2048
_NOT_A_KERNELS_FAULT = (torch.OutOfMemoryError, ProcessLostError, ShoalError)
# Of a replayed step outside exact mode, for the median row. The kernels and shapes are those of the eager step, so the
# error is normally 0. But NCCL may sum in another order in a graph, which can even send one row to another expert.
_REPLAY_TOLERANCE = 0.1

_AVOID_GRAPHS = "--enforce-eager runs without graphs"
_AVOID_EXACT = "Leaving out --exact (or giving --no-exact) runs without batch invariance"
_AVOID_MEMORY = "A lower --free-gpu-memory-fraction leaves more room, and --no-startup-check leaves the check out"
_AVOID_NCCL = (
    "In the workers' environment, NCCL_P2P_DISABLE=1 avoids direct copies between GPUs, NCCL_SOCKET_IFNAME chooses the "
    "network interface, and NCCL_DEBUG=INFO logs what NCCL tries"
)


def _avoid_kernels(config: EngineConfig) -> str:
    return f"--kernels reference{', in place of --exact,' if config.exact else ''} runs slowly without this kernel"


def _message(subject: str, problem: str, remedy: str) -> str:
    return f"the start-up check failed at {subject}: {problem}. {remedy}. `shoal check MODEL` writes a bug report"


def _describe_error(error: BaseException) -> str:
    """An exception on one line. A compiler's message can run to pages, with the cause at its end."""
    text = " ".join(str(error).split())
    return f"it raised {type(error).__name__}: {text if len(text) < 600 else f'{text[:200]} ... {text[-400:]}'}"


class FailureNamer:
    """An `Interceptor` that turns an op's exception, as when a kernel does not compile, into a ConfigError.

    A capture runs its step once as a warm-up. What fails after that is the graph's fault, and not an op's.
    """

    def __init__(self, config: EngineConfig, ops: Ops) -> None:
        self._config = config
        self._ops = ops
        self._in_capture = False
        self._is_warmed_up = False
        self._seen: set[tuple[object, ...]] = set()

    def __call__(self, name: str, op: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if name == "capture":
            return self._capture(op, *arguments)
        if self._in_capture and self._is_warmed_up:
            return op(*arguments, **keywords)
        try:
            result = op(*arguments, **keywords)
            # A GPU reports a bad address at some later call, unless the host waits. Once for each shape is enough.
            if (key := (name, *(x.shape for x in arguments if isinstance(x, Tensor)))) not in self._seen:
                self._seen.add(key)
                self._ops.runtime.record_event().synchronize()
        except _NOT_A_KERNELS_FAULT:
            raise
        except Exception as error:
            subject = describe_call(name, arguments, keywords)
            raise ConfigError(_message(subject, _describe_error(error), _avoid_kernels(self._config))) from error
        return result

    def _capture(self, capture: Callable[..., Any], run: Callable[[], None]) -> Any:
        def run_and_note() -> None:
            run()
            self._is_warmed_up = True

        self._in_capture, self._is_warmed_up = True, False
        try:
            return capture(run_and_note)
        except _NOT_A_KERNELS_FAULT:
            raise
        except Exception as error:
            message = _message("the capture of a step", _describe_error(error), _AVOID_GRAPHS)
            raise ConfigError(message) from error
        finally:
            self._in_capture = False


def naming_failed_ops(config: EngineConfig, ops: Ops) -> AbstractContextManager[None]:
    """Within the block, an op or a capture that raises stops the start with a ConfigError that names it."""
    return intercept(ops, FailureNamer(config, ops))


def require_working_collectives(ops: Ops, groups: ProcessGroups) -> None:
    """Check NCCL before the weights load. All processes of the groups must call it, and all raise if any must."""
    if groups.parallel == SINGLE_PROCESS or not isinstance(ops.runtime, GpuRuntime):
        return
    problem = None
    try:
        check_collectives(ops, groups)
    except Exception as error:
        problem = str(error) if isinstance(error, MismatchError) else _describe_error(error)
    _raise_together(groups, problem and f"the start-up check failed at NCCL's collectives: {problem}. {_AVOID_NCCL}")


@torch.no_grad()
def run_startup_check(
    config: EngineConfig, model: LoadedModel, planner: MemoryPlanner, groups: ProcessGroups
) -> list[str]:
    """Check a loaded model's ops and steps, and return what was checked. All processes of the groups must call it.

    If any of them finds a failure, all raise a ConfigError that names it.
    """
    ops = model.ops
    # Three rows are padded to a graph of four. Outside exact mode that could change the bits, so four are run.
    steps = TrialSteps(model.runner, planner, model.plan, max_requests=3 if ops.exact else 4)
    recorder = CallRecorder(ops, with_shift=bool(config.kv_cache_config.cache_reuse))
    shape = f"[{steps.num_requests}, {model.runner.model.hidden_states.shape[1]}] hidden states"
    with steps.borrow():
        with naming_failed_ops(config, ops), intercept(ops, recorder):
            steps.prefill()
            eager = steps.decode(steps.num_requests)
        _raise_together(groups, _check_ops(config, ops, recorder.checks))
        checked = list(recorder.checks)
        if model.runner.graphs.capture_sizes:
            for subject, check in (
                (f"a replayed decode step ({shape})", partial(_check_decode, steps, eager, ops.exact)),
                ("a replayed prefill step, with its logits and sampling", partial(_check_prefill, steps, ops.exact)),
            ):
                checked.append(subject)
                _raise_together(groups, _check_replay(subject, check))
        if ops.exact:
            checked.append(subject := f"a whole step's batch invariance ({shape})")
            difference = describe_difference(steps.decode(1), eager[:1])
            problem = difference and f"a request has other bits alone than in a batch ({difference})"
            _raise_together(groups, problem and _message(subject, problem, _AVOID_EXACT))
    return checked


def _check_ops(config: EngineConfig, ops: Ops, checks: Mapping[str, Check]) -> str | None:
    """Return the message for the first op that fails. No check calls a collective, so a process may stop early."""
    reference = ChunkedReference(ops)
    for subject, check in checks.items():
        try:
            check(ops, reference)
        except BatchDependenceError as error:
            return _message(subject, str(error), _AVOID_EXACT)
        except MismatchError as error:
            return _message(subject, str(error), _avoid_kernels(config))
        except torch.OutOfMemoryError:
            return _message(subject, "the KV cache left it too little memory", _AVOID_MEMORY)
        except Exception as error:
            return _message(subject, _describe_error(error), _avoid_kernels(config))
    return None


def _check_replay(subject: str, check: Callable[[], str | None]) -> str | None:
    """Return the message for a replayed step, if `check` says that something is wrong with it."""
    try:
        problem = check()
    except ProcessLostError:
        raise
    except Exception as error:  # the other processes may be in a collective, so there is no agreeing with them
        raise ConfigError(_message(subject, _describe_error(error), _AVOID_GRAPHS)) from error
    return problem and _message(subject, problem, _AVOID_GRAPHS)


def _check_decode(steps: TrialSteps, eager: Tensor, exact: bool) -> str | None:
    return _compare_replay(steps.decode(steps.num_requests, replay=True), eager, exact)


def _check_prefill(steps: TrialSteps, exact: bool) -> str | None:
    (eager, _), (logits, tokens) = steps.prefill(), steps.prefill(replay=True)
    if problem := _compare_replay(logits, eager, exact):
        return problem
    is_wrong = any(row[token] < row.max() for row, token in zip(logits, tokens, strict=False))  # never with a NaN
    return "it sampled a greedy token that is not the likeliest" if is_wrong else None


def _compare_replay(replayed: Tensor, eager: Tensor, exact: bool) -> str | None:
    """Say what is wrong with a replay's result, given that of the same step run op by op on checked ops."""
    if not (difference := describe_difference(replayed, eager)):
        return None
    errors = ((replayed.double() - eager).norm(dim=1) / eager.double().norm(dim=1))[eager.isfinite().all(1)]
    if exact or (len(errors) and not errors.quantile(0.5, interpolation="higher") <= _REPLAY_TOLERANCE):  # or NaN
        return f"it differs from the same step run op by op ({difference})"
    return None


def _raise_together(groups: ProcessGroups, message: str | None) -> None:
    """Raise, in every process, the first process's message if any has one. So none waits for one that has stopped."""
    own = torch.tensor(list((message or "").encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)), dtype=torch.uint8)
    gathered = groups.ep.all_gather(groups.tp.all_gather(own))
    for ep_rank, shards in enumerate(gathered):
        for tp_rank, data in enumerate(shards):
            if text := bytes(data.tolist()).decode(errors="ignore").rstrip():
                places = [f"worker {ep_rank}"] * (len(gathered) > 1) + [f"shard {tp_rank}"] * (len(shards) > 1)
                raise ConfigError(f"on {', '.join(places)}, {text}" if places else text)
