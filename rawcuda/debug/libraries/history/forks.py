"""Notes a fork after CUDA has started. CUPTI reports nothing in the child, so its failures cannot be seen."""

from __future__ import annotations

import sys
import traceback

from rawcuda.debug.libraries.history.records import HISTORY
from rawcuda.debug.mode.places import Place, is_library_code
from rawcuda.debug.mode.tally import TALLY


def note_fork() -> None:
    """Add a note to the summary, if CUDA has started. Call this in the parent, just before the fork."""
    HISTORY.catch_up()
    if HISTORY.started:
        note = (
            f"The process forked at {_users_line()}, after CUDA was started {HISTORY.started}. "
            "CUDA fails in such a child with an initialization error; if the child needs the GPU, start it "
            "with multiprocessing's 'spawn' method"
        )
        TALLY.notes[note] = None


def _users_line() -> Place | str:
    for frame, line in traceback.walk_stack(sys._getframe()):
        is_standard = str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names
        if not (is_standard or is_library_code(frame.f_code, frame.f_globals)):
            return Place(frame.f_code.co_filename, line, "")
    return "an unknown line"
