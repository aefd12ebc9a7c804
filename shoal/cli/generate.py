"""`shoal generate`: one prompt, answered by a new engine or by a running server."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from shoal.api.results import Choice
from shoal.cli.connect import auth_flags, connect
from shoal.cli.flags import config_file_flag, drop_unset, engine_settings, flags_for, pop_settings
from shoal.config import EngineConfig, KvCacheConfig, ServerConfig
from shoal.errors import ConfigError
from shoal.request import SamplingParams

if TYPE_CHECKING:
    from shoal.api.engine_client import EngineClient


_GENERATE_PARAMS = (
    *("max_tokens", "min_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "priority", "cache_salt", "kv_cache_retention"),
    *("structured_outputs", "model"),
)


@click.command()
@click.argument("arguments", nargs=-1, metavar="MODEL PROMPT")
@click.option("--address", metavar="HOST:PORT", help="Use the server at this gRPC address, in place of loading MODEL.")
@auth_flags
@click.option("--raw", is_flag=True, help="Complete PROMPT as plain text, without the chat template.")
@click.option("--json", "as_json", is_flag=True, help="Print one object: text, token_ids, finish_reason, usage.")
@flags_for(SamplingParams, only=_GENERATE_PARAMS)
@config_file_flag
@flags_for(EngineConfig)
@flags_for(KvCacheConfig)
def generate(arguments: tuple[str, ...], address: str | None, raw: bool, as_json: bool, **options: Any) -> None:
    """Generate from one prompt, and stream the output."""
    params = SamplingParams.from_dict(drop_unset(pop_settings(options, SamplingParams)))
    if len(arguments) not in ((1,) if address else (1, 2) if options["config"] else (2,)):
        raise click.UsageError("give MODEL and PROMPT, or --address and PROMPT. Quote a prompt that has spaces.")
    *model, text = arguments
    with _open_engine(model[0] if model else None, address, options) as engine:
        choice = Choice(0)
        for chunk in engine.stream(text if raw else [{"role": "user", "content": text}], params):
            choice.extend(chunk)
            if not as_json:
                print(chunk.reasoning, end="", flush=True, file=sys.stderr)
                print(chunk.text, end="", flush=True)
            elif chunk.usage:
                result = {"text": choice.text, "token_ids": choice.token_ids, "finish_reason": choice.finish_reason}
                result |= {"reasoning": choice.reasoning} if choice.reasoning else {}
                print(json.dumps(result | {"usage": asdict(chunk.usage)}), end="")
        print(flush=True)


def _open_engine(model: str | None, address: str | None, options: dict[str, Any]) -> "EngineClient":
    """Connect to the server at `address`, or else start an engine. Flags that are for the other case are refused."""
    auth = {name: options.pop(name) for name in ("api_key", "tls", "ssl_ca_certs")}
    if address:
        if ignored := drop_unset(options):
            raise ConfigError(f"--{next(iter(ignored)).replace('_', '-')} is the server's to set, not --address's")
        return connect(address, **auth)
    if any(auth.values()):
        raise ConfigError("--api-key, --tls and --ssl-ca-certs are for a server, so they need --address")
    settings = engine_settings(model, options)
    pop_settings(settings, ServerConfig)  # ignored, so that the config file of `shoal serve` works here too
    EngineConfig.from_dict(settings)  # report a bad setting before the slow imports
    from shoal.api.engine import Engine

    return Engine(**settings)
