"""The `flowlayers` command: argument parsing and printing, and nothing else."""

import logging
from typing import Any

import click

from flowlayers.arguments import on_command_line
from flowlayers.cli.data_commands import index, inspect, pack
from flowlayers.cli.model_commands import convert, demo, evaluate, predict, report, train
from flowlayers.errors import Error


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise
        except (Error, OSError, MemoryError) as error:
            raise click.ClickException(str(error) or "out of memory") from error
        except KeyboardInterrupt as interrupt:
            if not getattr(interrupt, "is_silent", False):
                click.echo("Interrupted.", err=True)
            raise click.exceptions.Exit(130) from None


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from flowlayers.console import echo

        echo(record.getMessage())


@click.group(cls=_Commands, commands=[demo, train, predict, evaluate, report, convert, pack, index, inspect])
@click.version_option(package_name="flowlayers")
@click.pass_context
def main(context: click.Context) -> None:
    """Train conv nets from streamed data."""
    log, handler = logging.getLogger("flowlayers"), _Notices()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    context.with_resource(on_command_line())
    context.call_on_close(lambda: log.removeHandler(handler))
