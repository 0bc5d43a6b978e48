"""The fixtures of the cases."""

import pytest

from rawcuda.debug.libraries.history.records import HISTORY


@pytest.fixture
def says(capfd):
    """A function that asserts that some phrases have been printed, and returns all that was."""

    def check(*phrases):
        HISTORY.catch_up()
        printed = capfd.readouterr().err
        assert [phrase for phrase in phrases if phrase not in printed] == [], printed
        return printed

    return check
