"""Makes command-line flags from the definitions of the settings, and merges their values with a config file's."""

import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, TypeVar

import click
import yaml

from shoal._fields import Settings
from shoal.errors import ConfigError

Command = TypeVar("Command", bound=Callable[..., Any])


def _flag_name(field: Field[Any]) -> str:
    return str(field.metadata["flag"] or field.name)


def flags_for(
    settings_class: type[Settings], *, only: Collection[str] | None = None, **defaults: object
) -> Callable[[Command], Command]:
    """A decorator that adds a flag for each field of `settings_class` that has a help text, or for `only` those.

    Values stay text, for the field's own rule to parse. `defaults` override the fields' own for this command.
    """

    def decorate(command: Command) -> Command:
        for field in reversed(fields(settings_class)):
            if not field.metadata["doc"] or (only is not None and field.name not in only):
                continue
            flag, doc = _flag_name(field).replace("_", "-"), field.metadata["doc"]
            if (default := defaults.get(field.name, field.default)) not in (None, ()):
                doc += f" [default: {str(default).lower()}]"
            if field.type in (bool, bool | None):
                option = click.option(f"--{flag}/--no-{flag}", default=None, help=doc)
            elif field.type in (tuple[str, ...], str | tuple[str, ...] | None):
                option = click.option(f"--{flag}", multiple=True, help=f"{doc} May be repeated.")
            else:
                metavar = field.metadata["rule"].metavar
                option = click.option(f"--{flag}", metavar=metavar, default=defaults.get(field.name), help=doc)
            command = option(command)
        return command

    return decorate


config_file_flag = click.option(
    "--config", metavar="FILE", help="A YAML or JSON file of settings, named as the flags are. Flags override it."
)


def pop_settings(values: dict[str, Any], settings_class: type[Settings]) -> dict[str, Any]:
    """Remove from `values`, and return, those that are settings of `settings_class`."""
    return {name: values.pop(name) for name in map(_flag_name, fields(settings_class)) if name in values}


def drop_unset(values: dict[str, Any]) -> dict[str, Any]:
    """The values of the flags that were given on the command line."""
    return {name: value for name, value in values.items() if value not in (None, ())}


def _normalise_keys(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """A mapping with keys such as Max-Model-Len spelt as max_model_len. A repeated key raises ValueError."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        name = str(key).strip().lower().replace("-", "_")
        if name in mapping:
            raise ValueError(f"{name} is set twice")
        mapping[name] = value
    return mapping


class _YamlLoader(yaml.SafeLoader):
    """A safe YAML loader that applies `_normalise_keys` to every mapping."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)
        return _normalise_keys(self.construct_pairs(node, deep=True))


def read_config_file(name: str | None) -> dict[str, Any]:
    """The settings in a config file, which is JSON if its name ends in .json and YAML otherwise."""
    if name is None:
        return {}
    try:
        text = Path(name).read_text(encoding="utf-8-sig")
        is_json = name.lower().endswith(".json")
        values = json.loads(text, object_pairs_hook=_normalise_keys) if is_json else yaml.load(text, _YamlLoader)
    except UnicodeDecodeError:
        raise ConfigError(f"{name} is not UTF-8 text: save it as UTF-8") from None
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read {name}: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict | None):
        raise ConfigError(f"{name} must map settings to values, as in 'max_model_len: 4096'")
    return values or {}


def engine_settings(model: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """The settings of the --config file, overridden by MODEL and by the flags that were given."""
    from_file = read_config_file(options.pop("config"))
    return require_model(from_file | drop_unset(options | {"model": model}))


def require_model(settings: dict[str, Any]) -> dict[str, Any]:
    if "model" not in settings:
        raise ConfigError("name a MODEL, such as HuggingFaceTB/SmolLM2-135M-Instruct")
    return settings
