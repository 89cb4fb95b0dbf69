import numpy as np

import flowlayers as fl
from tests.cli.test_results import invoke
from tests.parsers.test_formats import tiff


def test_pack_tells_of_numbered_folders_and_can_give_them_their_numbers(tmp_path):
    """The files hold floats beyond 1, which are packed untouched."""
    for number in (1, 2, 10):
        (tmp_path / f"digits/{number}").mkdir(parents=True)
        (tmp_path / f"digits/{number}/a.tif").write_bytes(tiff(np.full((2, 2, 1), number, np.float32)))
    assert "--classes 0..10" in invoke("pack", tmp_path / "digits", tmp_path / "sorted").stderr
    invoke("pack", tmp_path / "digits", tmp_path / "numbered", "--classes", "0..10")
    assert fl.data.Lmdb(tmp_path / "numbered").labels().tolist() == [1, 10, 2]
    assert (
        "stores its labels" in invoke("pack", tmp_path / "sorted", tmp_path / "x", "--classes", "1,2", status=2).stderr
    )
