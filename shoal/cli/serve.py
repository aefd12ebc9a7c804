"""`shoal serve`: the HTTP and gRPC servers."""

import os
from typing import Any

import click

from shoal.cli.flags import config_file_flag, drop_unset, flags_for, pop_settings, read_config_file, require_model
from shoal.config import EngineConfig, KvCacheConfig, ServerConfig
from shoal.errors import ConfigError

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
    settings = read_config_file(options.pop("config")) | drop_unset(options | {"model": model})
    settings |= {name: key for name, key in keys.items() if settings.get(name) is None}
    server_config = ServerConfig.from_dict(pop_settings(settings, ServerConfig))
    if server_config.join:
        ray_address = settings.pop("ray_address", None)
        if name := next(iter(settings), None):
            raise ConfigError(f"--join takes the model and the engine's settings from the cluster: leave out {name}")
        from shoal.api.server.launcher import join

        return join(ray_address, server_config)
    engine_config = EngineConfig.from_dict(require_model(settings))
    if server_config.has_frontend_processes:
        from shoal.api.server.launcher import launch

        return launch(engine_config, server_config)
    from shoal.api.server import serve as server

    server.serve(engine_config, server_config)
