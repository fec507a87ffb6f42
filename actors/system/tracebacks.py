"""The traceback that is stored with a task."""

import os
from collections.abc import Sequence
from itertools import groupby
from traceback import FrameSummary, TracebackException
from typing import Final

from ...storage.values import clean_text
from .effects import call_user_code

_LONGEST: Final = 50_000
_DOOR: Final = call_user_code.__code__.co_filename
_KERNEL: Final = os.path.dirname(os.path.dirname(_DOOR)) + os.sep


def traceback_of(error: BaseException) -> str:
    whole = TracebackException.from_exception(error, compact=True)
    parts = [whole]
    while parts:
        part = parts.pop()
        part.stack[:] = _telling(part.stack)
        parts += [each for each in (part.__cause__, part.__context__, *(part.exceptions or ())) if each is not None]
    return clean_text("".join(whole.format())[-_LONGEST:])


def _telling(stack: Sequence[FrameSummary]) -> list[FrameSummary]:
    """Without the kernel's frames that only lead to the app's code, which outnumber the app's own ten to one."""
    runs = [list(run) for _, run in groupby(stack, lambda frame: frame.filename.startswith(_KERNEL))]
    return [frame for run in runs if run is runs[-1] or run[-1].filename != _DOOR for frame in run]
