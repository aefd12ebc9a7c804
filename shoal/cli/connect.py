"""The flags by which a command reaches a running server over gRPC."""

import os
from functools import reduce
from typing import TYPE_CHECKING, Any

import click

from shoal.cli.flags import Command

if TYPE_CHECKING:
    from shoal.api.engine_client import EngineClient


def auth_flags(command: Command) -> Command:
    """Add --api-key, --tls and --ssl-ca-certs to a command."""
    options = (
        click.option("--api-key", metavar="KEY", help="The server's key. Default: SHOAL_ADMIN_KEY, or SHOAL_API_KEY."),
        click.option("--tls", is_flag=True, help="Connect over TLS."),
        click.option("--ssl-ca-certs", metavar="FILE", help="Trust this PEM certificate. It implies --tls."),
    )
    return reduce(lambda decorated, option: option(decorated), reversed(options), command)


def client_flags(command: Command) -> Command:
    """Add --address and the `auth_flags` to a command."""
    address = click.option(
        "--address",
        default="127.0.0.1:50051",
        show_default=True,
        metavar="HOST:PORT",
        help="The server's gRPC address.",
    )
    return address(auth_flags(command))


def connect(address: str, api_key: str | None, tls: bool, ssl_ca_certs: str | None, **options: Any) -> "EngineClient":
    """A `Client` for the values of the `client_flags`."""
    from shoal.api.client import Client

    return Client(address, api_key=api_key or os.environ.get("SHOAL_ADMIN_KEY"), tls=ssl_ca_certs or tls, **options)
