"""One conversation of a replay, beside its recording."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate
from typing import Final

from .comparing import Comparison, Mismatch, excerpt, summary
from .steps import Step, Transcript, kind_of

_ENDED_FROM_OUTSIDE: Final = ("aborted", "unfinished", "deleted", "faulted", "restart_limit", "no_model", "no_price")


def was_cut_off(run: Step) -> bool:
    """Today's code cannot bring that end about. A response that a hook failed on was never stored."""
    lost_response = run["end"] == "hook_error" and run.get("detail", "").startswith(
        ("The hook after_response", "The hook on_yield")
    )
    return lost_response or run["end"] in _ENDED_FROM_OUTSIDE


def end_text(reason: str, detail: str | None) -> str:
    return "The run is answered." if reason == "done" else f"The run ends as {reason}. {detail or ''}".strip()


class Track:
    def __init__(self, recording: Step, above: str = "", after: str | None = None) -> None:
        self.runs: Sequence[Step] = recording["runs"]
        self.recorded = [step for run in self.runs for step in run["steps"]]
        self.stops = list(accumulate(len(run["steps"]) for run in self.runs))
        """For each run, the place after its last step."""
        self.today = Transcript(after)
        self.subagents: dict[tuple[int, int], Track] = {}
        """By the place of a step, and the subagent's own among those that it has."""
        self._above = above
        self._compared = 0

    def run_at(self, place: int) -> int:
        """The run that has a step at this place, or else the last."""
        return min(bisect_left(self.stops, place + 1), len(self.runs) - 1)

    def where(self, place: int, run: int | None = None) -> str:
        run = self.run_at(place) if run is None else run
        steps = self.runs[run]["steps"]
        asked = next((f' ("{excerpt(each["user"], length=40)}")' for each in steps if "user" in each), "")
        return f"{self._above}run {run + 1}{asked}, step {place - self.stops[run] + len(steps) + 1}"

    def expected(self, place: int, run: int) -> str:
        if place < self.stops[run]:
            return summary(self.recorded[place])
        return end_text(self.runs[run].get("end", "done"), self.runs[run].get("detail"))

    def after(self, place: int) -> Iterator[tuple[int, Step]]:
        """The steps between a response and the next of its run."""
        for later in range(place + 1, self.stops[self.run_at(place)]):
            if kind_of(self.recorded[later]) == "model":
                return
            yield later, self.recorded[later]

    def mismatches(
        self, comparison: Comparison, stored: Collection[str], beginning: str | None
    ) -> Iterator[tuple[str, Mismatch]]:
        """With their places, in the order of the transcript. `beginning` is a call that has passed its hooks."""
        ids = {place: call_id for call_id, place in self.today.calls.items() if place[0] >= self._compared}
        for place, today in list(enumerate(self.today.steps))[self._compared :]:
            if place >= len(self.recorded):
                last = len(self.runs) - 1
                yield self.where(place), Mismatch("the next step", self.expected(place, last), summary(today))
                return
            yield from ((self.where(place), each) for each in comparison.of_steps(self.recorded[place], today))
            for (step, _), subagent in sorted(self.subagents.items()):
                yield from subagent.mismatches(comparison, stored, beginning) if step == place else ()
            pairs = zip(self.recorded[place].get("calls", ()), today.get("calls", ()), strict=False)
            for number, (then, now) in enumerate(pairs):
                call_id = ids[place, number]
                found = comparison.of_calls(then, now, began=call_id == beginning, is_stored=call_id in stored)
                yield from ((self.where(place), each) for each in found)
            self._compared = place  # Its calls may yet end.
