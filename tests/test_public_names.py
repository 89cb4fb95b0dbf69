from pathlib import Path

from tests.public_names import listed


def test_the_public_names_and_flags_are_those_that_were_released():
    """A line may be added, or gain an optional argument at its end. Any other change breaks users' programs."""
    assert list(listed()) == Path(__file__).with_name("public_names.txt").read_text("utf-8").splitlines()
