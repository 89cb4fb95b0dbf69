"""The commands `train`, `predict` and `demo`."""

import shlex
from pathlib import Path
from typing import Any

import click

from flowlayers.cli.options import (
    DEVICE,
    IMPORT,
    MEAN,
    OUT,
    OVERWRITE,
    PRECISION,
    SCALE,
    THREADS,
    WEIGHTS,
    read_settings,
)
from flowlayers.errors import SettingError


@click.command()
@click.argument("job")
@click.option("--data", metavar="PATH", help="For the job's build function; or where a Caffe or SINGA job's data is.")
@click.option("--weights", metavar="FILE", help="Start from these weights.")
@click.option("--steps", type=click.IntRange(1), help="The number of updates.")
@DEVICE
@THREADS
@PRECISION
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
    from flowlayers.tools.jobs import default_folder, load_job, told_once

    names = ("device", "threads", "precision", "ranks", "resume", "overwrite", "tensorboard")
    running = {name: options.pop(name) for name in names}
    with abort_on_error(team := Ranks() if running["ranks"] == 1 else world()):
        if running["ranks"] and team.size > 1:
            raise SettingError("--ranks plays all ranks in one process; leave it out under mpiexec")
        with told_once(team):
            loaded = load_job(job, **options)
        if summary:
            told = loaded.net.summary(loaded.train.batch_size, ranks=running["ranks"] or team.size)
        else:
            out = out or default_folder(Path(job).stem, running["resume"], running["overwrite"])
            loaded.run(out, **running)
            told = f"Saved {click.format_filename(out / MODEL_FILE)}"
    if team.leads:
        click.echo(told)


@click.command()
@click.argument("model_path", metavar="MODEL")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@WEIGHTS
@click.option("--output", metavar="FILE", type=Path, help="Write all outputs to a .npz or .csv file.")
@MEAN
@SCALE
@IMPORT
@DEVICE
@THREADS
@PRECISION
def predict(model_path: str, inputs: tuple[str, ...], output: Path | None, **options: Any) -> None:
    """Run MODEL on image files, folders of them, or .npy and .npz arrays.

    MODEL is a model file, a run's folder, or a Caffe net or SINGA job.conf with --weights.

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
@DEVICE
@THREADS
@PRECISION
def demo(out: Path | None, overwrite: bool, **hardware: Any) -> None:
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
    job.run(out, ranks=1, overwrite=overwrite, **hardware)
    last = read_metrics(out)[-1]
    model, image, packed = (shlex.quote(str(path)) for path in (out / MODEL_FILE, picture, out / "data"))
    program = click.get_current_context().find_root().info_name
    click.echo(f"\nTest accuracy {last['accuracy']:.1%}, after {last['seconds']:.0f} s. Next, try:")
    click.echo(f"  {program} predict {model} {image}")
    click.echo(f"  {program} report {shlex.quote(str(out))}")
    click.echo(f"  {program} inspect {shlex.quote(str(out / 'data' / 'train'))}")
    click.echo(f"  {program} train pipelines/lenet.py --data {packed} --steps 2000    (in the repository)")
    click.echo(f"  {program} train finetune --data PHOTOS    (a folder with a subfolder for each class)")
