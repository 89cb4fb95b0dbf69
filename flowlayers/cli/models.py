"""The commands `train`, `predict` and `demo`."""

import ast
import shlex
from pathlib import Path
from typing import Any

import click

_DEVICE = click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda, or cuda:N.")
_THREADS = click.option("--threads", type=click.IntRange(1), help="By default, all the CPUs that may be used.")
_OUT = click.option("--out", metavar="DIR", type=Path, help="The run's folder; by default a new one under runs/.")
_OVERWRITE = click.option("--overwrite", is_flag=True, help="Replace a run that is already in --out.")


def _settings(context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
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


@click.command()
@click.argument("job")
@click.option("--data", metavar="PATH", help="Handed to the job's build function.")
@click.option("--weights", metavar="FILE", help="Start from these weights.")
@click.option("--steps", type=click.IntRange(1), help="The number of updates.")
@_DEVICE
@_THREADS
@click.option("--seed", type=click.IntRange(0), help="For the first weights, dropout, and the training stream.")
@click.option("--log-every", type=click.IntRange(1), help="Steps between lines of training metrics.")
@_OUT
@_OVERWRITE
@click.option(
    "--set", "settings", metavar="NAME=VALUE", multiple=True, callback=_settings, help="An argument of build."
)
def train(job: str, device: str, threads: int | None, out: Path | None, overwrite: bool, **overrides: Any) -> None:
    """Train JOB: a Python file that defines build(data, **settings), or `finetune` for a folder of photos."""
    from flowlayers.tools.jobs import fresh_folder, load_job

    out = out or fresh_folder(Path(job).stem)
    load_job(job, **overrides).run(out, device=device, threads=threads, overwrite=overwrite)
    click.echo(f"Saved {click.format_filename(out / 'model.safetensors')}")


@click.command()
@click.argument("model_path", metavar="MODEL")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--weights", metavar="FILE", help="Use these weights in place of the model's own.")
@click.option("--output", metavar="FILE", type=Path, help="Write all outputs to a .npz or .csv file.")
@_DEVICE
@_THREADS
def predict(
    model_path: str, inputs: tuple[str, ...], weights: str | None, output: Path | None, **hardware: Any
) -> None:
    """Run MODEL on image files, folders of them, or .npy and .npz arrays.

    Images and uint8 arrays get the preprocessing that the model was trained with. Other arrays go in as they are.
    """
    import numpy as np

    from flowlayers.tools.predict import check_destination, predict_files, write_predictions
    from flowlayers.training.model import load

    if output:
        check_destination(output)
    model = load(model_path, **hardware)
    if weights:
        model.load_weights(weights)
    click.echo(f"predicting on {model.device}", err=True)
    found = predict_files(model, inputs)
    if output:
        write_predictions(output, found)
        click.echo(
            f"Wrote {', '.join(found.outputs)} for {len(found.names):,} inputs to {click.format_filename(output)}"
        )
        return
    for row, name in enumerate(map(click.format_filename, found.names)):
        if found.best:
            click.echo(f"{name}\t{click.format_filename(found.best[row][0])}\t{found.best[row][1]:.3f}")
            continue
        for key, values in found.outputs.items():
            text = np.array2string(values[row].ravel(), precision=4, threshold=16, max_line_width=10_000)
            click.echo(f"{name}\t{key}\t{text}")


@click.command()
@_OUT
@_OVERWRITE
@_DEVICE
@_THREADS
def demo(out: Path | None, overwrite: bool, **hardware: Any) -> None:
    """Pack a sample of Fashion-MNIST into LMDBs, stream them, train a small conv net and test it."""
    from flowlayers.tools import demo as tool
    from flowlayers.tools.jobs import fresh_folder
    from flowlayers.training.journal import check_free, read_metrics

    out = out or fresh_folder("demo")
    check_free(out, overwrite)
    picture = tool.pack_sample(out / "data", overwrite)
    job = tool.build(out / "data")
    click.echo(job.net.summary(job.train.batch_size))
    job.run(out, overwrite=overwrite, **hardware)
    last = read_metrics(out)[-1]
    model, image, packed = (shlex.quote(str(path)) for path in (out / "model.safetensors", picture, out / "data"))
    program = click.get_current_context().find_root().info_name
    click.echo(f"\nTest accuracy {last['accuracy']:.1%}, after {last['seconds']:.0f} s. Next, try:")
    click.echo(f"  {program} predict {model} {image}")
    click.echo(f"  {program} inspect {shlex.quote(str(out / 'data' / 'train'))}")
    click.echo(f"  {program} train pipelines/lenet.py --data {packed} --steps 2000    (in the repository)")
    click.echo(f"  {program} train finetune --data PHOTOS    (a folder with a subfolder for each class)")
