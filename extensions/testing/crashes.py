"""Running a scenario under many crashes."""

import asyncio
import contextlib
import logging
import random
import re
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

from ...actors import DefinitionError, InvalidInput
from .loop import SkippingLoop
from .storage import Fault
from .trial import Plan, Trial

Scenario: TypeAlias = Callable[[Trial], Coroutine[Any, Any, object]]

CRASHES: Final[tuple[Fault, ...]] = ("before", "after", "ack_lost")

_WIND_DOWN_SECONDS: Final = 10.0
_MOST_RANDOM_CRASHES: Final = 200
"""In one trial. It then runs on undisturbed, so that even a scenario that starts over each time comes to an end."""


class TrialFailed(AssertionError):
    """The message names the crashes, and the call that replays them. `__cause__` is what went wrong."""


@dataclass(frozen=True, slots=True)
class Coverage:
    """How much a crash test tried. Print it for a summary, or add several together."""

    trials: int = 0
    crashes: int = 0
    commits: int = 0

    def __add__(self, other: "Coverage") -> "Coverage":
        return Coverage(self.trials + other.trials, self.crashes + other.crashes, self.commits + other.commits)

    def __str__(self) -> str:
        return f"{self.crashes:,} crashes in {self.trials:,} trials of {self.commits:,} commits"


def crash_everywhere(
    scenario: Scenario, *, seed: int = 0, slow: bool = False, only: str | None = None, timeout: float = 30.0
) -> Coverage:
    """Runs `scenario(trial)` undisturbed, and then three times for each commit: with a crash before it, after it, and
    after it with the acknowledgement lost. Raises `TrialFailed` at the first broken promise, hang or failed assertion.

    Args:
        seed: For `trial.random`, and for all timing.
        slow: Whether the store takes a random while over each call.
        only: One crash point to replay, such as "after:7".
        timeout: The seconds of real time after which a trial counts as hung.
    """

    def attempt(fault: Fault | None, commit: int) -> Coverage:
        point = f', only="{fault}:{commit}"' if fault else ""
        replay = f"crash_everywhere({_name(scenario)}, seed={seed}{', slow=True' * slow}{point})"
        plan = Plan(lambda number: fault if number == commit else None, slow)
        return _try(scenario, seed, plan, timeout, replay)

    if only is not None:
        found = re.fullmatch(rf"({'|'.join(CRASHES)}):([1-9][0-9]*)", str(only))
        if found is None:
            raise InvalidInput(f'A crash point is written "before:7", "after:7" or "ack_lost:7", and not {only!r}.')
        covered = attempt(next(each for each in CRASHES if each == found[1]), int(found[2]))
        if covered.commits < int(found[2]):
            raise InvalidInput(f"The scenario never reaches {only}: it makes {covered.commits} commits.")
        return covered
    undisturbed = attempt(None, 0)
    points = ((fault, commit) for commit in range(1, undisturbed.commits + 1) for fault in CRASHES)
    return sum((attempt(*point) for point in points), undisturbed)


def crash_nowhere(scenario: Scenario, timeout: float = 30.0) -> Coverage:
    """Only the undisturbed trial."""
    return _try(scenario, 0, Plan(lambda number: None, False), timeout, f"crash_everywhere({_name(scenario)})")


def crash_randomly(
    scenario: Scenario, *, seeds: Iterable[int] = range(100), rate: float = 0.1, timeout: float = 30.0
) -> Coverage:
    """Runs `scenario(trial)` once for each seed, with crash upon crash, in recovery too.

    About `rate` of the commits crash. Under some seeds the store is slow, and under some it also rejects commits.
    """
    if not 0 <= rate < 1:
        raise InvalidInput(f"rate is the share of commits that crash, from 0 to less than 1, and not {rate!r}.")
    covered = Coverage()
    for seed in seeds:
        replay = f"crash_randomly({_name(scenario)}, seeds=[{seed}], rate={rate})"
        covered += _try(scenario, seed, _random_plan(seed, rate), timeout, replay)
    if not covered.trials:
        raise InvalidInput("No seed was given, so nothing was tried. Pass some, as in seeds=range(100).")
    return covered


def _random_plan(seed: int, rate: float) -> Plan:
    luck = random.Random(f"faults {seed}")
    rejections, crashes = luck.choice((0, 0, 0.05, 0.3)), 0

    def fault_at(commit: int) -> Fault | None:
        nonlocal crashes
        if crashes >= _MOST_RANDOM_CRASHES:
            return None
        if luck.random() < rate:
            crashes += 1
            return luck.choice(CRASHES)
        return "reject" if luck.random() < rejections else None

    # These crashes are no task's fault, so none is given up for them unless the scenario sets a limit.
    return Plan(fault_at, luck.random() < 0.5, {"restart_limit": 2 * _MOST_RANDOM_CRASHES})


def _try(scenario: Scenario, seed: int, plan: Plan, timeout: float, replay: str) -> Coverage:
    __tracebackhide__ = True
    _require_no_loop()
    loop, logger, outer_luck = SkippingLoop(timeout), logging.getLogger("repertory"), random.getstate()
    trial = Trial(loop, seed, plan)
    random.seed(seed)  # Retry jitter draws from it.
    logger.addFilter(trial._is_worth_logging)
    try:
        failure = loop.run_until_complete(trial._judge(scenario))
    finally:
        _close(loop)
        logger.removeFilter(trial._is_worth_logging)
        random.setstate(outer_luck)
    if failure is not None:
        crashes = f"a crash {trial.crashes[-1]}" if trial.crashes else "no crash at all"
        earlier = f", the last of {len(trial.crashes)}" if len(trial.crashes) > 1 else ""
        raise TrialFailed(
            f"{_name(scenario)} failed after {crashes}{earlier}.\n"
            f"{type(failure).__name__}: {failure}\nReplay it with: {replay}"
        ) from failure
    if not trial.commits:
        raise DefinitionError(f"{_name(scenario)} committed nothing. Do its work inside `await trial.run(app, ...)`.")
    return Coverage(1, len(trial.crashes), trial.commits)


def _close(loop: SkippingLoop) -> None:
    """Unlike `asyncio.run`, it does not wait for ever on a task that ignores its cancellation."""

    async def wind_down() -> None:
        if left := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in left:
                task.cancel()
            await asyncio.wait(left)
        await loop.shutdown_asyncgens()
        loop.stop()

    loop.on_stuck = lambda why: loop.stop()
    with contextlib.closing(loop):
        winding_down = loop.create_task(wind_down())
        loop.call_later(_WIND_DOWN_SECONDS, loop.stop)
        loop.run_forever()
        winding_down.cancel()


def _require_no_loop() -> None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    raise DefinitionError("Each trial runs on an event loop of its own. Call this from a plain `def`, with no await.")


def _name(scenario: Scenario) -> str:
    return getattr(scenario, "__name__", "scenario")
