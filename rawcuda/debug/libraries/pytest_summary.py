"""The part of the pytest plugin that ends a run in debug mode with the summary of launches."""

from __future__ import annotations

from typing import Any

import pytest

from rawcuda.debug.libraries import summary
from rawcuda.debug.libraries.history.records import HISTORY
from rawcuda.debug.mode.tally import TALLY


class PytestSummary:
    """Prints the summary. With pytest-xdist, each worker sends its counts to the controller."""

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            HISTORY.catch_up()
            output["rawcuda_tally"] = TALLY.to_plain()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if counts := getattr(node, "workeroutput", {}).get("rawcuda_tally"):
            TALLY.merge(counts)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.write_line(summary.text("rawcuda"), red=not TALLY.checked)
