"""`shoal serve`: the HTTP and gRPC servers."""

import os
from typing import Any

import click

from shoal.cli.flags import config_file_flag, engine_settings, flags_for, pop_settings
from shoal.config import EngineConfig, KvCacheConfig, ServerConfig

_LIST_FLAGS = ("--served-model-name", "--lora-modules")


class _ServeCommand(click.Command):
    """Reads `MODEL --served-model-name A B`, which is vLLM's spelling, as if the flag were repeated.

    The same goes for `--lora-modules`.
    """

    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        expanded: list[str] = []
        for argument in arguments:
            # Unless MODEL came first, a word after the first name is MODEL.
            follows_value = len(expanded) > 1 and expanded[-2] in _LIST_FLAGS
            if follows_value and not (argument.startswith("-") or expanded[0].startswith("-")):
                expanded.append(expanded[-2])
            expanded.append(argument)
        return super().parse_args(context, expanded)


@click.command(cls=_ServeCommand)
@click.argument("model", required=False, metavar="MODEL")
@flags_for(ServerConfig)
@config_file_flag
@flags_for(EngineConfig)
@flags_for(KvCacheConfig)
def serve(model: str | None, **options: Any) -> None:
    """Serve a model over an OpenAI-compatible HTTP API and gRPC."""
    keys = {name: key for name in ("api_key", "admin_key") if (key := os.environ.get(f"SHOAL_{name.upper()}"))}
    settings = engine_settings(model, options)
    settings |= {name: key for name, key in keys.items() if settings.get(name) is None}
    server_config = ServerConfig.from_dict(pop_settings(settings, ServerConfig))
    engine_config = EngineConfig.from_dict(settings)
    from shoal.api.server import serve as server

    server.serve(engine_config, server_config)
