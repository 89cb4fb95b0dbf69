import pytest

from flowlayers.errors import Error
from flowlayers.tools.finetune import build
from tests.stream.sources import photo_folder


@pytest.mark.parametrize(
    ("inside", "settings", "message"),
    [
        ("cat", {}, "one subfolder of photos for each"),
        ("", {"folds": 2.0}, "folds must be a whole number"),
        ("", {"fold": 1.0}, "fold must be a whole number"),
        ("", {"folds": 7}, "from 2 to the 6 photos"),
        ("", {"fold": 5}, "fold under it"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_are_read(inside, settings, message, tmp_path):
    with pytest.raises(Error, match=message):
        build(str(photo_folder(tmp_path) / inside), weights="absent", **settings)
