"""The `shoal` command. Whatever is slow to import waits until a command needs it."""

import gc
import json
import logging
import os
import signal
import sys
from dataclasses import asdict
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from shoal._fields import SIZE
from shoal.api.results import Choice
from shoal.cli.batch import batch
from shoal.cli.bench import bench
from shoal.cli.flags import F, config_file_flag, engine_settings, flags, given, take
from shoal.config import EngineConfig, KvCacheConfig, ServerConfig, SimulationConfig
from shoal.errors import ConfigError, ShoalError
from shoal.request import SamplingParams

if TYPE_CHECKING:
    from shoal.api.engine_client import EngineClient

_GENERATE_PARAMS = (
    *("max_tokens", "min_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "priority", "cache_salt", "kv_cache_retention"),
    "structured_outputs",
)
_PLANNED_FIELDS = (
    *("revision", "dtype", "device", "max_model_len", "max_num_seqs", "max_num_batched_tokens"),
    *("workers", "tensor_parallel_size", "expert_parallel", "speculative_tokens"),
)
_PLANNED_CACHE_FIELDS = (
    *("max_tokens", "tokens_per_block", "free_gpu_memory_fraction", "max_gpu_total_bytes", "host_cache_size"),
    *("max_attention_window", "sink_token_length", "cross_kv_cache_fraction", "dtype"),
)
_SIMULATED_CACHE_FIELDS = (
    *("max_tokens", "tokens_per_block", "host_cache_size", "attention_dp_events_gather_period_ms"),
    *("enable_block_reuse", "enable_partial_reuse", "copy_on_partial_reuse"),
)


def _access_flags(command: F) -> F:
    options = (
        click.option("--api-key", metavar="KEY", help="The server's key. Default: SHOAL_ADMIN_KEY, or SHOAL_API_KEY."),
        click.option("--tls", is_flag=True, help="The server speaks TLS."),
        click.option("--ssl-ca-certs", metavar="FILE", help="Trust this PEM certificate. It implies --tls."),
    )
    return reduce(lambda decorated, option: option(decorated), reversed(options), command)


def _client_flags(command: F) -> F:
    address = {"default": "127.0.0.1:50051", "metavar": "HOST:PORT", "help": "The server's gRPC port."}
    return click.option("--address", show_default=True, **address)(_access_flags(command))  # type: ignore[arg-type]


def _connect(address: str, api_key: str | None, tls: bool, ssl_ca_certs: str | None, **options: Any) -> "EngineClient":
    from shoal.api.client import Client

    return Client(address, api_key=api_key or os.environ.get("SHOAL_ADMIN_KEY"), tls=ssl_ca_certs or tls, **options)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="shoal")
def shoal() -> None:
    """Serve language models on Ray. MODEL is a hub id or a folder."""


@shoal.command()
@click.argument("arguments", nargs=-1, metavar="MODEL PROMPT")
@click.option("--address", metavar="HOST:PORT", help="Ask this server's gRPC port, in place of MODEL.")
@_access_flags
@click.option("--raw", is_flag=True, help="Continue the text, without the chat template.")
@click.option("--json", "as_json", is_flag=True, help="Print one object: text, token_ids, finish_reason, usage.")
@flags(SamplingParams, only=_GENERATE_PARAMS)
@config_file_flag
@flags(EngineConfig)
@flags(KvCacheConfig)
def generate(arguments: tuple[str, ...], address: str | None, raw: bool, as_json: bool, **options: Any) -> None:
    """Answer one prompt, streamed to standard output."""
    params = SamplingParams.from_dict(given(take(options, SamplingParams)))
    if len(arguments) not in ((1,) if address else (1, 2) if options["config"] else (2,)):
        raise click.UsageError("give MODEL and PROMPT, or --address and PROMPT. Quote a prompt that has spaces.")
    *model, text = arguments
    access = {name: options.pop(name) for name in ("api_key", "tls", "ssl_ca_certs")}
    if address:
        if ignored := given(options):
            raise ConfigError(f"--{next(iter(ignored)).replace('_', '-')} is the server's to set, not --address's")
        door = _connect(address, **access)
    elif any(access.values()):
        raise ConfigError("--api-key, --tls and --ssl-ca-certs are for a server, so they need --address")
    else:
        settings = engine_settings(model[0] if model else None, options)
        take(settings, ServerConfig)  # so that one file serves both commands
        EngineConfig.from_dict(settings)  # a bad one should not wait for the imports
        from shoal.api.engine import Engine

        door = Engine(**settings)
    with door:
        answer = Choice(0)
        for piece in door.stream(text if raw else [{"role": "user", "content": text}], params):
            answer.extend(piece)
            if not as_json:
                print(piece.reasoning, end="", flush=True, file=sys.stderr)
                print(piece.text, end="", flush=True)
            elif piece.usage:
                whole = {"text": answer.text, "token_ids": answer.token_ids, "finish_reason": answer.finish_reason}
                whole |= {"reasoning": answer.reasoning} if answer.reasoning else {}
                print(json.dumps(whole | {"usage": asdict(piece.usage)}), end="")
        print(flush=True)


@shoal.command()
@click.argument("model", required=False, metavar="MODEL")
@flags(ServerConfig)
@config_file_flag
@flags(EngineConfig)
@flags(KvCacheConfig)
def serve(model: str | None, **options: Any) -> None:
    """Serve a model over the OpenAI API and gRPC."""
    keys = {name: key for name in ("api_key", "admin_key") if (key := os.environ.get(f"SHOAL_{name.upper()}"))}
    settings = engine_settings(model, options)
    settings |= {name: key for name, key in keys.items() if settings.get(name) is None}
    server_config = ServerConfig.from_dict(take(settings, ServerConfig))
    engine_config = EngineConfig.from_dict(settings)
    from shoal.api.server import serve as server

    server.serve(engine_config, server_config)


@shoal.command()
@click.argument("model", required=False, metavar="MODEL")
@click.option("--device-memory", metavar="SIZE", help="A GPU's free memory, or with --device cpu a worker's.")
@config_file_flag
@flags(EngineConfig, only=_PLANNED_FIELDS)
@flags(KvCacheConfig, only=_PLANNED_CACHE_FIELDS)
def plan(model: str | None, device_memory: str | None, **options: Any) -> None:
    """Print a worker's memory plan, from the model's config alone. Default: for this machine."""
    settings = engine_settings(model, options)
    take(settings, ServerConfig)
    config = EngineConfig.from_dict(settings)
    try:
        memory = None if device_memory is None else SIZE.where("", bool).parse(device_memory)
    except ValueError:
        raise ConfigError(f"--device-memory must be a size above 0, such as 80GiB, not {device_memory!r}") from None
    from shoal.worker.build import plan_worker
    from shoal.worker.loading.checkpoint import Checkpoint

    device, planned = plan_worker(config, Checkpoint.pin(config.model, config.revision), memory)
    each = f", for each of {config.tensor_parallel_size} shards" if config.tensor_parallel_size > 1 else ""
    print(f"On {'a GPU' if device == 'cuda' else 'a CPU'}{each}: {planned}")


@shoal.command()
@_client_flags
@click.option("--json", "as_json", is_flag=True, help="Print all of it, as JSON.")
def status(as_json: bool, **server: Any) -> None:
    """Show a server's workers and their caches."""
    from shoal.cli.status_table import print_status

    with _connect(**server, timeout=10) as client:
        state = client.status()
    if as_json:
        print(json.dumps(state, indent=2))
    else:
        print_status(state)


@shoal.command()
@click.argument("workers", type=click.IntRange(1, 4096), metavar="N")
@click.option("--drain", type=click.IntRange(0, 2**31 - 1), metavar="RANK", help="This rank leaves in any case.")
@_client_flags
def scale(workers: int, drain: int | None, **server: Any) -> None:
    """Add or drain workers while serving, to have N. It returns at once: follow it with `shoal status`."""
    from shoal.cli.status_table import print_status

    with _connect(**server, timeout=10) as client:
        client.scale(workers, drain=drain)
        print_status(client.status())


@shoal.command()
@_client_flags
def events(**server: Any) -> None:
    """Follow a server's KV events, one JSON object a line."""
    with _connect(**server) as client:
        for event in client.events():
            print(json.dumps(event), flush=True)


@shoal.command()
@click.argument("trace", metavar="TRACE")
@click.option("--json", "as_json", is_flag=True, help="Print the outcome as JSON.")
@click.option("--plot", metavar="FILE", help="Also draw it, as a .png, .svg or .pdf file.")
@flags(EngineConfig, only=("workers", "routing", "max_num_seqs", "peer_bytes_per_second"))
@flags(KvCacheConfig, only=_SIMULATED_CACHE_FIELDS, tokens_per_block=256)  # traces are coarser still
@flags(SimulationConfig)
def simulate(trace: str, as_json: bool, plot: str | None, **options: Any) -> None:
    """Replay a Mooncake-format trace through the router and caches, without a model."""
    from tqdm import tqdm

    from shoal.cli import simulation_report
    from shoal.cluster.simulation.simulator import Simulation
    from shoal.cluster.simulation.trace import read_trace

    if plot and not (plot.lower().endswith((".png", ".svg", ".pdf")) and Path(plot).parent.is_dir()):
        raise ConfigError(f"--plot needs a .png, .svg or .pdf file in a folder that exists, not {plot}")
    timing = SimulationConfig.from_dict(given(take(options, SimulationConfig)))
    simulation = Simulation(EngineConfig.from_dict(given(options) | {"model": "none"}), timing)
    requests = read_trace(trace)
    gc.disable()  # it would search millions of pages, over and over, for cycles that they never form
    with tqdm(total=len(requests), unit=" requests", delay=2, leave=False, disable=None) as progress:
        simulation.run(requests, progress.update)
    summary = simulation.summary()
    print(json.dumps(summary, indent=2) if as_json else simulation_report.describe(summary))
    if plot:
        simulation_report.plot(summary, simulation.served, plot)


shoal.add_command(batch)
shoal.add_command(bench)


def main() -> None:
    log = logging.getLogger("shoal")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # which unwinds, and so stops Ray
    try:
        shoal(prog_name="shoal", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except (ShoalError, OSError) as error:
        sys.exit(f"shoal: {error}")
