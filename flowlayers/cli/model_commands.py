"""The commands that train or use a model: `train`, `predict`, `demo`, `eval`, `report` and `convert`."""

import json
import shlex
from pathlib import Path
from typing import Any

import click

from flowlayers.cli.data_commands import SHOWN_LINES
from flowlayers.cli.options import (
    IMPORT,
    OUT,
    OVERWRITE,
    ROOT,
    WEIGHTS,
    hardware,
    loading,
    parsed_settings,
    progress_bar,
    settings_option,
)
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
@settings_option("An argument of build, a setting of finetune, or a field of a Caffe or SINGA job.")
@click.option(
    "--resume", is_flag=True, help="Go on from the last checkpoint: of the run JOB, in --out, or of JOB's latest run."
)
@click.option("--checkpoint-every", metavar="STEPS", type=click.IntRange(1), help="By default, every minute.")
@click.option("--tensorboard", is_flag=True, help="Also log for TensorBoard, in the run's folder.")
@click.option("--ranks", type=click.IntRange(1), help="Partition the net for so many ranks, all in this process.")
@click.option("--summary", is_flag=True, help="Print the net, as it is rewired for the ranks, and do not train.")
@IMPORT
def train(job: str, out: Path | None, summary: bool, **options: Any) -> None:
    """Train JOB.

    JOB is a Python file that defines build(data, **settings), a Caffe solver, a SINGA job.conf, or the word `finetune`
    for labelled images or masks. With --resume, it may be a run's folder, and then needs no other option. Under
    `mpiexec -n N`, N ranks train it together.
    """
    from flowlayers.cli.resuming import command_of, resume_run
    from flowlayers.distributed.mpi import abort_on_error, world
    from flowlayers.model.model_file import MODEL_FILE
    from flowlayers.net.ranks import Ranks
    from flowlayers.tools.jobs import default_folder, load_job, log_on_rank_zero
    from flowlayers.training.job import RunOptions, run_job

    names = ("device", "threads", "precision", "ranks", "resume", "overwrite", "tensorboard")
    run_options = {name: options.pop(name) for name in names}
    ranks = Ranks() if run_options["ranks"] == 1 else world()
    context = click.get_current_context()
    with abort_on_error(ranks):
        # A repeated command has its first one as the context's object, and its job is never a run.
        may_be_run = run_options["resume"] and context.obj is None and not (job == "finetune" and options["data"])
        if may_be_run and ranks.from_lead(Path(job).is_dir):
            resume_run(context, Path(job), ranks)
            return
        if run_options["ranks"] and ranks.size > 1:
            raise SettingError("--ranks plays all ranks in one process; leave it out under mpiexec")
        with log_on_rank_zero(ranks):
            loaded = load_job(job, **options)
        if summary:
            message = loaded.net.summary(loaded.train.batch_size, ranks=run_options["ranks"] or ranks.size)
        else:
            out = out or default_folder(Path(job).stem, run_options["resume"], run_options["overwrite"])
            run_job(loaded, RunOptions(out, **run_options, command=command_of(context)))
            message = f"Saved {click.format_filename(out / MODEL_FILE)}"
    if ranks.leads:
        click.echo(message)


@click.command()
@click.argument("model_path", metavar="MODEL")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@WEIGHTS
@click.option(
    "--output",
    metavar="PATH",
    type=Path,
    help="A .npz or .csv file; or for masks, a folder or a .png.",
)
@click.option("--embeddings", is_flag=True, help="Also give each input's features, which the head reads.")
@click.option("--overwrite", is_flag=True, help="Replace masks that exist.")
@loading
@hardware
def predict(
    model_path: str, inputs: tuple[str, ...], output: Path | None, embeddings: bool, overwrite: bool, **options: Any
) -> None:
    """Run MODEL on image files, folders of them, or .npy and .npz arrays.

    MODEL is a model file, a run's folder, an ONNX file, or a Caffe net or SINGA job.conf with --weights.

    Images and uint8 arrays get the preprocessing that the model was trained with. Other arrays go in as they are.
    """
    from flowlayers.tools import predict_output as writing
    from flowlayers.tools.predict import open_model, predict_files

    if output:
        writing.check_destination(output)
        if embeddings and writing.wants_masks(output):
            raise SettingError("--embeddings needs an --output that ends in .npz or .csv")
    model = open_model(model_path, inputs, **options)
    click.echo(f"predicting on {model.device}", err=True)
    if output and writing.wants_masks(output):
        count = writing.write_masks(output, model, inputs, overwrite)
        click.echo(f"Wrote {count:,} mask(s) to {click.format_filename(output)}")
        return
    found = predict_files(model, inputs, embeddings, keep_maps=output is not None and output.suffix == ".npz")
    if output:
        writing.write_predictions(output, found)
        written = ", ".join(found.outputs) or "each class's share of the pixels"
        click.echo(f"Wrote {written} for {len(found.names):,} inputs to {click.format_filename(output)}")
        return
    for cells in writing.lines_of(found):
        click.echo(click.format_filename("\t".join(cells)))
    if found.table and found.table.kind == "segmentation":
        click.echo("These are shares of the pixels. --output FOLDER writes the masks.", err=True)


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
@settings_option("Where the data has its image, label or masks, or its classes, as for finetune.")
@ROOT
@WEIGHTS
@loading
@hardware
def evaluate(
    model_path: str, data: str, as_json: bool, root: str | None, settings: dict[str, Any], **options: Any
) -> None:
    """Print the metrics of MODEL, as a whole and for each class or number.

    MODEL is a model file, a run's folder, an ONNX file, or a Caffe net or SINGA job.conf with --weights. Images get the
    preprocessing that it was trained with, and classes are matched to its own by name.

    PATH is a source that inspect opens, such as class folders or a table, or images with their masks. Of data that is
    split into parts, the test set is used, or else the one named val.
    """
    from flowlayers.model.summary import table
    from flowlayers.report.curves import format_metric
    from flowlayers.report.metric_table import tabulated, weakest
    from flowlayers.tools import evaluate as tool
    from flowlayers.tools.predict import open_model

    source, layout = _test_data(model_path, data, root, settings)
    model = open_model(model_path, example=tool.example_of(source), **options)
    click.echo(click.format_filename(f"evaluating {source!r} on {model.device}"), err=True)
    with progress_bar(len(source)) as bar:
        found = tool.evaluate(model, source, options["threads"], bar.update, layout)
    lines = [
        f"records: {found.records:,}",
        *(f"{name}: {format_metric(name, value)}" for name, value in found.metrics.items()),
    ]
    shown: list[Any] = [each for each in found.table if each["records"]]
    if found.kind and len(shown) > SHOWN_LINES:
        lines.append(f"the weakest {SHOWN_LINES} of {len(shown):,} classes, all of which --json lists:")
        shown = weakest(found.kind, shown)[:SHOWN_LINES]
    if found.kind and shown:
        head, sides, rows = tabulated(found.kind, shown)
        lines += ["", table([head, *rows], sides)]
    click.echo(json.dumps(found.to_json()) if as_json else click.format_filename("\n".join(lines)))


def _test_data(model_path: str, data: str, root: str | None, settings: dict[str, Any]) -> tuple[Any, Any]:
    """Returns the source and its layout. The settings with which a run was fine-tuned are the default."""
    from flowlayers.model.model_file import CHECKPOINTS, MODEL_FILE
    from flowlayers.tools.tasks.held_out import SETTINGS, TrainedOn, open_for_run
    from flowlayers.training.command import Command

    if unknown := sorted(settings.keys() - set(SETTINGS)):
        raise SettingError(f"eval has no setting {unknown[0]!r}; it has image, label, masks and classes")
    path, trained = Path(model_path), None
    run = path.parents[1] if path.parent.name == CHECKPOINTS else path.parent if path.name == MODEL_FILE else path
    command = Command.read(run)
    if command and command.job == "finetune" and (own := command.options.get("--data")):
        trained = TrainedOn(own[0], parsed_settings(command.options.get("--set", ())), command.directory)
    return open_for_run(data, settings | ({"root": root} if root else {}), trained)


@click.command()
@click.argument("run", type=Path)
@click.option("--output", metavar="FILE", type=Path, help="By default RUN/report.html.")
@IMPORT
def report(run: Path, output: Path | None) -> None:
    """Write the folder RUN as one HTML page.

    It shows the curves, each class's metrics, the worst mistakes, where the time goes, the graph, and the weights.
    The run may be unfinished, or still going.
    """
    from flowlayers.report import write

    click.echo(f"Wrote {click.format_filename(write(run, output))}")


@click.command()
@click.argument("source", type=Path)
@click.argument("destination", type=Path)
@click.option("--weights", metavar="FILE", type=Path, multiple=True, help="The weights for SOURCE; later files win.")
@loading
@click.option("--uint8", is_flag=True, help="Build the normalisation into an ONNX file, so that it takes uint8 pixels.")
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
