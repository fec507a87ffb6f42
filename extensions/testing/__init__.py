"""The test kit: a fake clock, a store that fails on cue, and a crash at every commit."""

from .clock import FakeClock
from .storage import Fault, FaultyStorage

__all__ = ["FakeClock", "Fault", "FaultyStorage"]
