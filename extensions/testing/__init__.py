"""The test kit: a fake clock, a store that fails on cue, and a crash at every commit."""

from .clock import FakeClock
from .crashes import Coverage, TrialFailed, crash_everywhere, crash_randomly
from .storage import FaultyStorage
from .trial import BrokenPromise, Hang, Trial

__all__ = [
    "BrokenPromise",
    "Coverage",
    "FakeClock",
    "FaultyStorage",
    "Hang",
    "Trial",
    "TrialFailed",
    "crash_everywhere",
    "crash_randomly",
]
