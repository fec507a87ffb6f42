"""The test kit: a fake clock, a store that fails on cue, a crash at every commit, and replays."""

from .clock import FakeClock
from .crashes import Coverage, TrialFailed, crash_everywhere, crash_randomly
from .replaying import Difference, replay
from .storage import FaultyStorage
from .trial import BrokenPromise, Hang, Trial

__all__ = [
    "BrokenPromise",
    "Coverage",
    "Difference",
    "FakeClock",
    "FaultyStorage",
    "Hang",
    "Trial",
    "TrialFailed",
    "crash_everywhere",
    "crash_randomly",
    "replay",
]
