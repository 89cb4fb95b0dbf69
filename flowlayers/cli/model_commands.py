"""The commands that train or use a model: `train`, `predict`, `demo`, `eval`, `report` and `convert`."""

import json
import shlex
from pathlib import Path
from typing import Any

import click

from flowlayers.cli.data_commands import SHOWN_LINES
from flowlayers.cli.options import IMPORT, OUT, OVERWRITE, ROOT, WEIGHTS, hardware, loading, progress_bar, read_settings
from flowlayers.errors import SettingError


@click.command()
@click.argument("job")
@click.option("--data", metavar="PATH", help="For the job's build function; or where a Caffe or SINGA job's data is.")
@click.option("--weights", metavar="FILE", help="Start from these weights, or go on from a Caffe .solverstate.")
@click.option("--steps", type=click.IntRange(1), help="The number of updates.")
@hardware
@click.option("--seed", type=click.IntRange(0), help="For the first weights, dropout, and the training stream.")
@click.option("--log-every", type=click.IntRange(1), help="Steps between lines of training metrics.")
@OUT
@OVERWRITE
@click.option(
    "--set",
    "settings",
    metavar="NAME=VALUE",
    multiple=True,
    callback=read_settings,
    help="An argument of build, or a field of a Caffe or SINGA job.",
)
@click.option("--resume", is_flag=True, help="Go on from the last checkpoint in --out, or in JOB's latest run.")
@click.option("--checkpoint-every", metavar="STEPS", type=click.IntRange(1), help="By default, every minute.")
@click.option("--tensorboard", is_flag=True, help="Also log for TensorBoard, in the run's folder.")
@click.option("--ranks", type=click.IntRange(1), help="Partition the net for so many ranks, all in this process.")
@click.option("--summary", is_flag=True, help="Print the net, as it is rewired for the ranks, and do not train.")
@IMPORT
def train(job: str, out: Path | None, summary: bool, **options: Any) -> None:
    """Train JOB.

    JOB is a Python file that defines build(data, **settings), a Caffe solver, a SINGA job.conf, or the word `finetune`
    for a folder of photos. Under `mpiexec -n N`, N ranks train it together.
    """
    from flowlayers.distributed.mpi import abort_on_error, world
    from flowlayers.model.model_file import MODEL_FILE
    from flowlayers.net.ranks import Ranks
    from flowlayers.tools.jobs import default_folder, load_job, log_on_rank_zero

    names = ("device", "threads", "precision", "ranks", "resume", "overwrite", "tensorboard")
    run_options = {name: options.pop(name) for name in names}
    ranks = Ranks() if run_options["ranks"] == 1 else world()
    with abort_on_error(ranks):
        if run_options["ranks"] and ranks.size > 1:
            raise SettingError("--ranks plays all ranks in one process; leave it out under mpiexec")
        with log_on_rank_zero(ranks):
            loaded = load_job(job, **options)
        if summary:
            message = loaded.net.summary(loaded.train.batch_size, ranks=run_options["ranks"] or ranks.size)
        else:
            out = out or default_folder(Path(job).stem, run_options["resume"], run_options["overwrite"])
            loaded.run(out, **run_options)
            message = f"Saved {click.format_filename(out / MODEL_FILE)}"
    if ranks.leads:
        click.echo(message)


@click.command()
@click.argument("model_path", metavar="MODEL")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@WEIGHTS
@click.option("--output", metavar="FILE", type=Path, help="Write all outputs to a .npz or .csv file.")
@loading
@hardware
def predict(model_path: str, inputs: tuple[str, ...], output: Path | None, **options: Any) -> None:
    """Run MODEL on image files, folders of them, or .npy and .npz arrays.

    MODEL is a model file, a run's folder, an ONNX file, or a Caffe net or SINGA job.conf with --weights.

    Images and uint8 arrays get the preprocessing that the model was trained with. Other arrays go in as they are.
    """
    import numpy as np

    from flowlayers.tools.predict import check_destination, open_model, predict_files, write_predictions

    if output:
        check_destination(output)
    model = open_model(model_path, inputs, **options)
    click.echo(f"predicting on {model.device}", err=True)
    found = predict_files(model, inputs)
    if output:
        write_predictions(output, found)
        click.echo(
            f"Wrote {', '.join(found.outputs)} for {len(found.names):,} inputs to {click.format_filename(output)}"
        )
        return
    found.check_rows()
    for row, name in enumerate(map(click.format_filename, found.names)):
        if found.best:
            click.echo(f"{name}\t{click.format_filename(found.best[row][0])}\t{found.best[row][1]:.3f}")
            continue
        for key, values in found.outputs.items():
            text = np.array2string(values[row].ravel(), precision=4, threshold=16, max_line_width=10_000)
            click.echo(f"{name}\t{key}\t{text}")


@click.command()
@OUT
@OVERWRITE
@hardware
def demo(out: Path | None, overwrite: bool, **options: Any) -> None:
    """Pack a sample of Fashion-MNIST into LMDBs, stream them, train a small conv net and test it."""
    from flowlayers.distributed.mpi import launched_ranks
    from flowlayers.model.model_file import MODEL_FILE
    from flowlayers.tools import demo as tool
    from flowlayers.tools.jobs import default_folder
    from flowlayers.training.run_folder import locked_folder, read_metrics

    if launched_ranks() not in (1, None):
        raise SettingError("the demo is one process; run it without mpiexec, or use `flowlayers train`")
    out = out or default_folder("demo", overwrite=overwrite)
    with locked_folder(out, overwrite=overwrite):
        picture = tool.pack_sample(out / "data", overwrite)
    job = tool.build(out / "data")
    click.echo(job.net.summary(job.train.batch_size))
    job.run(out, ranks=1, overwrite=overwrite, **options)
    last = read_metrics(out)[-1]
    model, image, packed = (shlex.quote(str(path)) for path in (out / MODEL_FILE, picture, out / "data"))
    program = click.get_current_context().find_root().info_name
    click.echo(f"\nTest accuracy {last['accuracy']:.1%}, after {last['seconds']:.0f} s. Next, try:")
    click.echo(f"  {program} predict {model} {image}")
    click.echo(f"  {program} report {shlex.quote(str(out))}")
    click.echo(f"  {program} inspect {shlex.quote(str(out / 'data' / 'train'))}")
    click.echo(f"  {program} train pipelines/lenet.py --data {packed} --steps 2000    (in the repository)")
    click.echo(f"  {program} train finetune --data PHOTOS    (a folder with a subfolder for each class)")


@click.command("eval")
@click.argument("model_path", metavar="MODEL")
@click.option("--data", metavar="PATH", required=True, help="The labelled data.")
@click.option("--json", "as_json", is_flag=True, help="Print everything, as JSON.")
@ROOT
@WEIGHTS
@loading
@hardware
def evaluate(model_path: str, data: str, as_json: bool, root: str | None, **options: Any) -> None:
    """Print the loss, accuracy and per-class recall and precision of MODEL.

    MODEL is a model file, a run's folder, an ONNX file, or a Caffe net or SINGA job.conf with --weights. Images get the
    preprocessing that it was trained with, and classes are matched to its own by name.

    PATH is a source that inspect opens, such as class folders or a list file. Of a folder that holds a train and a
    test set, as image folders, list files, LMDBs or IDX files, the test set is used, or else the one named val.
    """
    from flowlayers.model.summary import table
    from flowlayers.report.confusion import COLUMNS, weakest
    from flowlayers.report.curves import format_metric
    from flowlayers.tools import evaluate as tool
    from flowlayers.tools.predict import open_model

    source = tool.open_test_data(data, root)
    model = open_model(model_path, example=tool.example_of(source), **options)
    click.echo(click.format_filename(f"evaluating {source!r} on {model.device}"), err=True)
    with progress_bar(len(source)) as bar:
        found = tool.evaluate(model, source, options["threads"], bar.update)
    lines = [
        f"records: {found.records:,}",
        *(f"{name}: {format_metric(name, value)}" for name, value in found.metrics.items()),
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


@click.command()
@click.argument("source", type=Path)
@click.argument("destination", type=Path)
@click.option("--weights", metavar="FILE", type=Path, multiple=True, help="The weights for SOURCE; later files win.")
@loading
@click.option("--overwrite", is_flag=True, help="Replace files that exist.")
def convert(source: Path, destination: Path, **options: Any) -> None:
    """Write the model SOURCE in the format that DESTINATION's name asks for.

    SOURCE is a model file, a run's folder, an ONNX file, or a Caffe net or SINGA job.conf with --weights.

    \b
    .safetensors    our model file
    .h5             the same in HDF5
    .onnx           ONNX, for any batch size
    .prototxt       a Caffe deploy file, and its .caffemodel
    .caffemodel     Caffe's weights; .caffemodel.h5 for its HDF5 form
    .bin            a SINGA checkpoint, as is step<N>-worker<N>
    """
    from flowlayers.tools import convert as tool

    for path in tool.convert(source, destination, **options):
        click.echo(f"Wrote {click.format_filename(path)}")
