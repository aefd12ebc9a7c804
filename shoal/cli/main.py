"""The `shoal` command group, and its entry point."""

import os
import signal
import sys

import click

from shoal.api.console_log import log_to_console
from shoal.cli.admin import events, roll, scale, status, stop
from shoal.cli.batch import batch
from shoal.cli.bench import bench
from shoal.cli.check import check
from shoal.cli.generate import generate
from shoal.cli.plan import plan
from shoal.cli.serve import serve
from shoal.cli.simulate import simulate
from shoal.errors import ShoalError


@click.group(
    commands=[generate, serve, batch, plan, check, status, scale, roll, stop, events, bench, simulate],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="shoal")
def shoal() -> None:
    """Serve language models on Ray. MODEL is a Hugging Face Hub id or a local folder."""


def main() -> None:
    """Run the command line. An expected error is printed as one line, without a traceback."""
    log_to_console()
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinding stops Ray cleanly
    try:
        shoal(prog_name="shoal", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except (ShoalError, OSError) as error:
        sys.exit(f"shoal: {error}")
