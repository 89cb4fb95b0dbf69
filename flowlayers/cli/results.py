"""The commands `eval` and `report`."""

import json
from pathlib import Path
from typing import Any

import click

from flowlayers.cli.data import SHOWN_LINES
from flowlayers.cli.options import DEVICE, IMPORT, MEAN, PRECISION, ROOT, SCALE, THREADS, WEIGHTS


@click.command("eval")
@click.argument("model_path", metavar="MODEL")
@click.option("--data", metavar="PATH", required=True, help="The labelled data.")
@click.option("--json", "as_json", is_flag=True, help="Print everything, as JSON.")
@ROOT
@WEIGHTS
@MEAN
@SCALE
@IMPORT
@DEVICE
@THREADS
@PRECISION
def evaluate(model_path: str, data: str, as_json: bool, root: str | None, **options: Any) -> None:
    """Tell the loss, accuracy and per-class figures of MODEL.

    MODEL is a model file, a run's folder, or a Caffe net or SINGA job.conf with --weights. Images get the
    preprocessing that it was trained with, and classes are matched to its own by name.

    PATH is a source that inspect opens, such as class folders or a list file. Of a folder that holds a train and a
    test set, as image folders, list files, LMDBs or IDX files, the test set is used, or else the one named val.
    """
    from tqdm import tqdm

    from flowlayers.model.summary import table
    from flowlayers.report.classes import COLUMNS, weakest
    from flowlayers.report.curves import figure
    from flowlayers.tools import evaluate as tool
    from flowlayers.tools.evaluation_data import example_of, open_test_data
    from flowlayers.tools.predict import open_model

    source = open_test_data(data, root)
    model = open_model(model_path, example=example_of(source), **options)
    click.echo(click.format_filename(f"evaluating {source!r} on {model.device}"), err=True)
    with tqdm(total=len(source), unit=" records", disable=None, leave=False) as bar:
        found = tool.evaluate(model, source, options["threads"], bar.update)
    lines = [
        f"records: {found.records:,}",
        *(f"{name}: {figure(name, value)}" for name, value in found.metrics.items()),
    ]
    shown = [each for each in found.classes if each.records]
    if len(shown) > SHOWN_LINES:
        lines.append(f"the weakest {SHOWN_LINES} of {len(shown):,} classes, all of which --json lists:")
        shown = weakest(shown)[:SHOWN_LINES]
    if shown:
        lines += ["", table([COLUMNS, *(each.cells() for each in shown)], "<>>>")]
    click.echo(json.dumps(found.to_json()) if as_json else click.format_filename("\n".join(lines)))


@click.command()
@click.argument("run", type=Path)
@click.option("--output", metavar="FILE", type=Path, help="By default RUN/report.html.")
@IMPORT
def report(run: Path, output: Path | None) -> None:
    """Write the folder RUN as one HTML page.

    It shows the curves, the confusions and worst mistakes, where the time goes, the graph, and the weights. The run may
    be unfinished, or still going.
    """
    from flowlayers.report import write

    click.echo(f"Wrote {click.format_filename(write(run, output))}")
