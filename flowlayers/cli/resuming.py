"""Records the options of `flowlayers train`, and repeats them for `flowlayers train --resume RUN`."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from pathlib import Path

import click
from click.core import ParameterSource

from flowlayers.cli.options import AS_TYPED
from flowlayers.console import echo
from flowlayers.errors import SettingError
from flowlayers.net.ranks import Ranks
from flowlayers.training.command import COMMAND_FILE, Command
from flowlayers.training.run_folder import holds_run

_NOT_REPEATED = ("out", "resume", "overwrite", "summary")
_REPEATABLE, _PATHS = ("--set", "--import"), ("--data", "--weights", "--import")


def command_of(context: click.Context) -> Command:
    """Returns the job and the options that were typed, without those that only say where and whether to run."""
    options = {}
    for option in context.command.params:
        name = option.name or ""
        is_typed = context.get_parameter_source(name) is ParameterSource.COMMANDLINE
        if isinstance(option, click.Option) and is_typed and name not in _NOT_REPEATED:
            values = context.meta[f"{AS_TYPED}.{name}"] if option.multiple else [context.params[name]]
            options[option.opts[0]] = [] if option.is_flag else list(map(str, values))
    return Command(context.params["job"], options, os.getcwd())


def resume_run(context: click.Context, run: Path, ranks: Ranks) -> None:
    """Runs the command that started `run` again, from the folder that it was given in. New options replace its own."""
    if (first := ranks.from_lead(lambda: Command.read(run))) is None:
        if not ranks.from_lead(lambda: holds_run(run)):
            raise SettingError(f"{run} holds no run to resume")
        raise SettingError(
            f"{run} has no {COMMAND_FILE}, as Python or an earlier release started it; repeat the call with "
            f"resume=True, or the command with --resume --out {run}"
        )
    if context.params["out"] or context.params["overwrite"]:
        raise SettingError("train --resume RUN goes on in RUN itself, so it takes no --out and no --overwrite")
    moves = os.path.isdir(first.directory) and not os.path.samefile(first.directory, ".")
    options = dict(first.options)
    for flag, values in command_of(context).options.items():
        values = [
            os.path.abspath(each) if moves and flag in _PATHS and os.path.exists(each) else each for each in values
        ]
        options[flag] = [*(options.get(flag, ()) if flag in _REPEATABLE else ()), *values]
    command = replace(first, options=options)
    if ranks.leads:
        echo(click.format_filename(f"repeating {command}{f' in {first.directory}' if moves else ''}"))
    words = [*command.words(), "--resume", f"--out={run.absolute() if moves else run}"]
    words += ["--summary"] if context.params["summary"] else []
    with (
        contextlib.chdir(first.directory if moves else "."),
        context.command.make_context(context.info_name, words, context.parent, obj=first) as again,
    ):
        context.command.invoke(again)
