"""The command `convert`."""

from pathlib import Path
from typing import Any

import click

from flowlayers.cli.options import IMPORT, MEAN, SCALE


@click.command()
@click.argument("source", type=Path)
@click.argument("destination", type=Path)
@click.option("--weights", metavar="FILE", type=Path, multiple=True, help="The weights for SOURCE; later files win.")
@MEAN
@SCALE
@IMPORT
@click.option("--overwrite", is_flag=True, help="Replace files that exist.")
def convert(source: Path, destination: Path, **options: Any) -> None:
    """Write the model SOURCE in the format that DESTINATION's name asks for.

    SOURCE is a model file, a run's folder, or a Caffe net or SINGA job.conf with --weights.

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
