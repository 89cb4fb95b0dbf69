"""The options and the progress bar that several commands share."""

import ast
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

AS_TYPED = "flowlayers.as_typed"
"""With an option's name, this is the key under which a context's `meta` has its values before they were read."""
DEVICE = click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda, or cuda:N.")
PRECISION = click.option(
    "--precision",
    type=click.Choice(["float32", "tf32"]),
    default="float32",
    show_default=True,
    help="tf32 lets a GPU use its tensor cores, which round the factors of matrix products to 10 bits.",
)
THREADS = click.option("--threads", type=click.IntRange(1), help="By default, all the CPUs that may be used.")
OUT = click.option("--out", metavar="DIR", type=Path, help="The run's folder; by default a new one under runs/.")
OVERWRITE = click.option("--overwrite", is_flag=True, help="Replace a run that is already in --out.")
ROOT = click.option("--root", metavar="DIR", help="The folder that a list file's paths start from; by default its own.")
WEIGHTS = click.option(
    "--weights", metavar="FILE", help="The weights of a Caffe or SINGA net, or others for a model of ours."
)
MEAN = click.option("--mean", metavar="FILE|B,G,R", help="Take this off images, in the order of the net's channels.")
SCALE = click.option("--scale", type=float, help="Multiply images by this, after the mean.")


def _import(context: click.Context, parameter: click.Parameter, paths: tuple[str, ...]) -> None:
    context.meta[f"{AS_TYPED}.{parameter.name}"] = paths
    for path in paths:
        from flowlayers.tools.jobs import run_file

        run_file(Path(path))


IMPORT = click.option(
    "--import",
    metavar="FILE.py",
    type=click.Path(exists=True, dir_okay=False),
    multiple=True,
    expose_value=False,
    callback=_import,
    help="Run this file first, to register layers of your own.",
)


def hardware(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds --device, --threads and --precision to a command."""
    return DEVICE(THREADS(PRECISION(command)))


def loading(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options for loading a model: --mean, --scale and --import."""
    return MEAN(SCALE(IMPORT(command)))


def read_settings(context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    context.meta[f"{AS_TYPED}.{parameter.name}"] = pairs
    return parsed_settings(pairs)


def parsed_settings(pairs: Iterable[str]) -> dict[str, Any]:
    settings = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not (name and equals):
            raise click.BadParameter(f"expected NAME=VALUE, not {pair!r}")
        try:
            settings[name] = ast.literal_eval({"true": "True", "false": "False", "none": "None"}.get(text, text))
        except (ValueError, SyntaxError):
            settings[name] = text
    return settings


def settings_option(help: str) -> Callable[..., Any]:
    return click.option("--set", "settings", metavar="NAME=VALUE", multiple=True, callback=read_settings, help=help)


def progress_bar(records: int) -> Any:
    """Returns a bar that shows only on a terminal, and is erased when it ends."""
    from tqdm import tqdm

    return tqdm(total=records, unit=" records", disable=None, leave=False)
