"""Flags and config files, both made from the settings' own definitions."""

import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, TypeVar

import click
import yaml

from shoal._fields import Settings
from shoal.errors import ConfigError

F = TypeVar("F", bound=Callable[..., Any])


def _name(field: Field[Any]) -> str:
    return str(field.metadata["flag"] or field.name)


def flags(kind: type[Settings], *, only: Collection[str] | None = None, **defaults: object) -> Callable[[F], F]:
    """A flag for each documented field. Values stay text, for the field's own rule to parse.

    `defaults` replace the fields' own for this command.
    """

    def decorate(command: F) -> F:
        for field in reversed(fields(kind)):
            if not field.metadata["doc"] or (only is not None and field.name not in only):
                continue
            flag, doc = _name(field).replace("_", "-"), field.metadata["doc"]
            if (default := defaults.get(field.name, field.default)) not in (None, ()):
                doc += f" [default: {str(default).lower()}]"
            if field.type in (bool, bool | None):
                option = click.option(f"--{flag}/--no-{flag}", default=None, help=doc)
            elif field.type == tuple[str, ...]:
                option = click.option(f"--{flag}", multiple=True, help=f"{doc} May be repeated.")
            else:
                metavar = field.metadata["rule"].metavar
                option = click.option(f"--{flag}", metavar=metavar, default=defaults.get(field.name), help=doc)
            command = option(command)
        return command

    return decorate


config_file_flag = click.option(
    "--config", metavar="FILE", help="Settings in YAML or JSON, named as the flags are. Flags win."
)


def take(values: dict[str, Any], kind: type[Settings]) -> dict[str, Any]:
    """Remove and return the values that belong to `kind`."""
    return {name: values.pop(name) for name in map(_name, fields(kind)) if name in values}


def given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value not in (None, ())}


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        name = str(key).strip().lower().replace("-", "_")
        if name in mapping:
            raise ValueError(f"{name} is set twice")
        mapping[name] = value
    return mapping


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        self.flatten_mapping(node)
        return _unique(self.construct_pairs(node, deep=True))


def read_config_file(name: str | None) -> dict[str, Any]:
    if name is None:
        return {}
    try:
        text = Path(name).read_text(encoding="utf-8-sig")
        is_json = name.lower().endswith(".json")
        values = json.loads(text, object_pairs_hook=_unique) if is_json else yaml.load(text, _Loader)
    except UnicodeDecodeError:
        raise ConfigError(f"{name} is not UTF-8 text: save it as UTF-8") from None
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read {name}: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict | None):
        raise ConfigError(f"{name} must map settings to values, as in 'max_model_len: 4096'")
    return values or {}


def engine_settings(model: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """The config file's settings, with the flags that were given laid over them."""
    from_file = read_config_file(options.pop("config"))
    settings = from_file | given(options | {"model": model})
    if "model" not in settings:
        raise ConfigError("name a MODEL, such as HuggingFaceTB/SmolLM2-135M-Instruct")
    return settings
