"""The manual's examples run, and its commands exist. A new page in docs/ is enrolled by being there."""

import re
import shlex
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import click
import pytest

import flowlayers as fl
from flowlayers.cli import main
from flowlayers.layers.layer import REGISTRY
from tests.interop.writing import CPU, classify, data, dense, given, layer, solver, write
from tests.stream.sources import digits, idx, photo_folder

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FASHION = "/usr/share/datasets/fashion-mnist"
COMMAND = re.compile(r"^\s*(?:\w+=\S+ +)*(?:mpi(?:exec|run) .*? )?(?:\S*python3? -m |\S*/)?flowlayers +(.+)", re.M)


def blocks(page, language):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return list(map(textwrap.dedent, found))


def commands(page):
    return COMMAND.findall(re.sub(r"\\\n", " ", "".join(blocks(page, "sh"))).replace("&&", "\n"))


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A working folder with small stand-ins for the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    photo_folder(tmp_path / "photos")
    records = digits(20, (28, 28), classes=10)
    Path("fashion").mkdir()
    for part in ("train", "t10k"):
        Path(f"fashion/{part}-images-idx3-ubyte").write_bytes(idx([each["image"] for each in records]))
        Path(f"fashion/{part}-labels-idx1-ubyte").write_bytes(idx(records.labels()))
    fl.data.write_lmdb("lmdb", digits(8, (1, 28, 28)))
    solver(data(), classify("data"))
    write("deploy.prototxt", given(1, 1, 28, 28), dense("ip", "data"), layer("prob", "Softmax", "ip"))
    fl.interop.save(fl.interop.load("deploy.prototxt", **CPU), "model.caffemodel")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.stem)
def test_the_examples_run(page, files, monkeypatch):
    """A page's blocks run in order as one program, on the stand-ins, and with long trainings cut to ten steps."""
    program = re.sub(r"\bsteps=\d[\d_]{2,}", "steps=10", "\n".join(blocks(page, "python")).replace(FASHION, "fashion"))
    module, path = ModuleType("example"), Path("example.py").absolute()
    monkeypatch.setitem(sys.modules, "example", module)
    path.write_text(program, "utf-8")
    before = dict(REGISTRY)
    try:
        exec(compile(program, path, "exec"), vars(module))
    finally:
        REGISTRY.clear()
        REGISTRY.update(before)


def parse(line):
    """Parses a command, or a synopsis with `[--optional N]` and `SEVERAL...`, and does not run it."""
    words = shlex.split(re.sub(r"\[(?=[-A-Z])|(?<=[\w=])\](?=[ .\]]|$)|\.\.\.", "", line), comments=True)
    name, *arguments = ("1" if word == "N" else word for word in words)
    context = click.Context(main)
    _, command, arguments = main.resolve_command(context, [name, *arguments])
    try:
        command.make_context(name, arguments, parent=context)
    except click.BadParameter as error:
        if isinstance(error, click.MissingParameter) or not isinstance(error.param.type, click.Path):
            raise  # only the files that an example names need not exist


@pytest.mark.parametrize("line", sorted({line for page in PAGES for line in commands(page)}))
def test_the_commands_parse(line):
    parse(line)
    assert [name for name in re.findall(r"\bpipelines/\w+\.py", line) if not (ROOT / name).exists()] == []


@pytest.mark.parametrize(
    "line", ["flowlayers trian JOB", "mpiexec -n 2 flowlayers train JOB [--step N]", "python -m flowlayers pack photos"]
)
def test_a_wrong_command_would_be_noticed(line, tmp_path):
    (tmp_path / "page.md").write_text(f"```sh\ncd flowlayers && {line}  # a comment\n```\n", "utf-8")
    (found,) = commands(tmp_path / "page.md")
    with pytest.raises(click.UsageError):
        parse(found)


def test_the_reference_lists_every_layer():
    text = (ROOT / "docs" / "layers.md").read_text("utf-8")
    built_in = [name for name, kind in REGISTRY.items() if kind.__module__.startswith("flowlayers.")]
    assert [name for name in built_in if f"`{name}(" not in text] == []
