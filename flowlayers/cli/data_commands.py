"""The commands `pack`, `index` and `inspect`."""

import json
import re
from pathlib import Path
from typing import Any

import click

from flowlayers.cli.options import ROOT, progress_bar, read_settings

_SHOWN_KINDS, SHOWN_LINES = 5, 30


def _size(context: click.Context, parameter: click.Parameter, text: str | None) -> int | tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)(?:[xX](\d+))?", text)):
        raise click.BadParameter(f"expected a shorter side such as 256, or HEIGHTxWIDTH such as 32x32, not {text!r}")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def _classes(context: click.Context, parameter: click.Parameter, text: str | None) -> list[str] | None:
    if text is not None and (match := re.fullmatch(r"(\d{1,7})\.\.(\d{1,7})", text)):
        return [str(number) for number in range(int(match[1]), int(match[2]) + 1)]
    return None if text is None else [name.strip() for name in text.split(",")]


def _png(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    """Refuses a bad name before a whole data set is read."""
    if path is not None:
        from flowlayers.report.sample_sheet import check_sheet_path

        check_sheet_path(path)
    return path


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.argument("out")
@click.option("--format", type=click.Choice(["lmdb", "shard", "tar"]), help="By default lmdb, or tar for OUT.tar.")
@click.option("--resize", metavar="SIDE|HxW", callback=_size, help="The shorter side, or the exact size.")
@click.option("--encoding", type=click.Choice(["keep", "raw", "jpg", "png"]), default="keep", show_default=True)
@click.option("--color", type=click.Choice(["grey", "bgr"]), help="Store grey images, or raw ones in Caffe's order.")
@click.option("--source-color", type=click.Choice(["rgb", "bgr"]), help="The order of SOURCE's raw images.")
@click.option("--classes", metavar="A,B,C|0..N", callback=_classes, help="The classes in the order of their labels.")
@click.option("--mean-file", metavar="FILE", help="Also write the mean image, as .binaryproto or .npy.")
@click.option("--shuffle", is_flag=True, help="Store the records in a random order.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option("--shard-size", type=click.IntRange(1), help="Write a folder of tar files of this many records.")
@click.option("--max-bad-records", type=click.IntRange(0), default=0, help="Leave out up to this many bad records.")
@click.option("--append", is_flag=True, help="Add to a shard.")
@click.option("--overwrite", is_flag=True, help="Replace OUT, once the new data is complete.")
@ROOT
def pack(sources: tuple[str, ...], out: str, root: str | None, source_color: str | None, **options: Any) -> None:
    """Write SOURCE to OUT as an LMDB, a SINGA shard or WebDataset tar files.

    SOURCE is any of those, class folders, a list file, a table, COCO's JSON, or IDX images. Samples and class folders
    may also be in a .tar.gz, .tar.bz2, .tar.xz or .zip, which is unpacked under TMPDIR meanwhile. OUT appears whole or
    not at all, with its index.
    """
    from flowlayers.data import Folder, Table
    from flowlayers.data.detect import open_source
    from flowlayers.tools import pack as tool

    settings = {name: options.pop(name) for name in ("shuffle", "seed", "max_bad_records", "classes")}
    source = open_source(sources, root, source_color, **settings)
    if settings["classes"] and not (isinstance(source, Folder | Table) or getattr(source, "_folder_labels", None)):
        raise click.UsageError(f"--classes goes with class folders or a list file, but {source!r} stores its labels")
    with progress_bar(len(source)) as bar:
        packed = tool.pack(source, out, progress=bar.update, **options)
    left_out = f", and left out {len(packed.skipped):,} bad" if packed.skipped else ""
    click.echo(f"Wrote {packed.records:,} records to {click.format_filename(out)}{left_out}.")


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--key-ends", type=click.Choice(["auto", "first_dot", "last_dot"]), help="For tars, as in Tar.")
@click.option("--overwrite", is_flag=True, help="Accept records that have changed since they were indexed.")
def index(paths: tuple[str, ...], key_ends: str | None, overwrite: bool) -> None:
    """Store an index beside the tars, shards or LMDBs at PATH, with a checksum for each record.

    Streams then start without scanning the data, on any machine. The data itself is not changed.
    """
    from flowlayers.tools.index import index as tool

    with progress_bar(0) as bar:

        def progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        records = tool(paths, key_ends=key_ends, overwrite=overwrite, progress=progress)
    click.echo(f"Indexed {records:,} records.")


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--limit", type=click.IntRange(1), help="Read only this many records, evenly spaced.")
@click.option("--json", "as_json", is_flag=True, help="Print everything, as JSON.")
@ROOT
@click.option("--sheet", metavar="FILE.png", type=Path, callback=_png, help="Draw samples with their labels.")
@click.option("--data", metavar="PATH", help="For a job, as in train.")
@click.option("--set", "settings", metavar="NAME=VALUE", multiple=True, callback=read_settings, help="For a job, too.")
def inspect(
    sources: tuple[str, ...], limit: int | None, as_json: bool, root: str | None, sheet: Path | None, **job: Any
) -> None:
    """Print the format, count, shapes, classes and bad records of SOURCE.

    The exit status is 1 if any record is bad.

    SOURCE may also be a job that train takes. --sheet then draws its training stream, as augmented.
    """
    from flowlayers.data.detect import open_source
    from flowlayers.tools import inspect as tool

    if tool.is_job(sources[0]):
        from flowlayers.tools.jobs import load_job

        if not sheet or sources[1:] or limit or as_json or root:
            raise click.UsageError(f"{sources[0]} is a job, which takes --sheet FILE.png, and only --data and --set")
        _draw(load_job(sources[0], **job).train, sheet)
        return
    if any(job.values()):
        raise click.UsageError(f"--data and --set go with a job, but {sources[0]} is none")
    source = open_source(sources, root)
    with progress_bar(min(limit or len(source), len(source))) as bar:
        found = tool.inspect(source, limit, bar.update)
    lines = [
        f"format: {found.format}",
        f"records: {found.records:,}" + (f" ({found.read:,} read)" if found.read < found.records else ""),
        *([f"raw colour order: {found.color_order}"] if found.color_order else []),
    ]
    for name, kinds in found.fields.items():
        shown = [f"{kind} ({count:,})" for kind, count in kinds.most_common(_SHOWN_KINDS)]
        others = [f"and {len(kinds) - len(shown):,} other kinds"] if len(kinds) > len(shown) else []
        lines.append(f"{name}: {', '.join(shown + others)}")
    lines += _listed("classes", [f"{name}: {count:,}" for name, count in found.classes.items()])
    lines += _listed("bad records", found.bad_records)
    click.echo(json.dumps(vars(found), indent=2) if as_json else click.format_filename("\n".join(lines)))
    if sheet:
        _draw(tool.samples_of(source), sheet)
    if found.bad_records:
        raise click.exceptions.Exit(1)


def _draw(stream: Any, path: Path) -> None:
    from flowlayers.report import sheet

    sheet(stream, path)
    click.echo(f"Wrote {click.format_filename(path)}", err=True)


def _listed(title: str, items: list[str]) -> list[str]:
    rest = [f"and {len(items) - SHOWN_LINES:,} more, which --json lists"] if len(items) > SHOWN_LINES else []
    return [f"{title}: {len(items):,}", *(f"  {item}" for item in items[:SHOWN_LINES] + rest)]
