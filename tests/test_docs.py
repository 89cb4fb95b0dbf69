import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

from flowlayers.layers.layer import REGISTRY

DOCS = Path(__file__).resolve().parents[1] / "docs"


@pytest.mark.parametrize("page", ["layers", "writing-a-layer", "training", "gpu"])
def test_the_examples_run(page, tmp_path, monkeypatch, simulator):
    module = ModuleType("example")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "example", module)
    before = dict(REGISTRY)
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text("utf-8"), re.DOTALL)
    assert blocks
    (tmp_path / "example.py").write_text("\n".join(blocks), "utf-8")
    try:
        exec(compile("\n".join(blocks), tmp_path / "example.py", "exec"), vars(module))
    finally:
        REGISTRY.clear()
        REGISTRY.update(before)


def test_the_reference_lists_every_layer():
    text = (DOCS / "layers.md").read_text("utf-8")
    built_in = [name for name, kind in REGISTRY.items() if kind.__module__.startswith("flowlayers.")]
    assert [name for name in built_in if f"`{name}(" not in text] == []
