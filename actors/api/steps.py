"""What a function does through its journal: steps, sleeps, and waits for signals and for other work."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Any, TypeVar, get_type_hints
from uuid import UUID

from pydantic import BaseModel

from ...storage import Json, RepertoryError
from ...storage.values import clean_text, freeze_exact, thaw
from ..definitions.retries import RetryPolicy
from ..definitions.typed import Codec
from ..errors import DefinitionError, InvalidInput, describe
from ..ledger.draft import Draft
from ..system.effects import call_user_code
from ..tasks.waits import mail_topic, take_signal
from .journal import Journal, JournalLine, Wanted, current_journal
from .once import RunningStep, captured_by, current_step, digest

Result = TypeVar("Result")


async def run_step(
    journal: Journal,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    key: str | None,
    policy: RetryPolicy | None,
) -> Any:
    name, codec = _described(function)
    values = [*_captured(function), *args, kwargs] if key is None else []
    deps = journal.attempt.engine.config.deps()
    arguments = digest(_comparable(values, deps)) if any(values) or args else ""
    line = await journal.claim(f"the step {name}" if key is None else f"the step with the key {key!r}", arguments)
    if line.number is None and arguments:
        # So that a rerun with other arguments is noticed, even if this one is cut off.
        await journal.write(line, lambda tx: {})
    error: BaseException | None = None
    outcome: Mapping[str, Json]
    limit = policy.timeout if policy else None
    while not line.data.keys() & {"value", "error"}:
        if "until" in line.data:
            await _until(journal, line.data["until"])
        try:
            value = await _try_step(journal, line, partial(function, *args, **kwargs), limit)
            outcome = {"value": codec.dump(value)}
        except Exception as raised:
            error, outcome = raised, _after_failure(journal, line, raised, policy)
        await journal.write(line, lambda tx: outcome)  # noqa: B023
    if "error" in line.data:
        journal.blame(error := error or _rebuilt(*line.data["error"]), line)
        raise error
    try:
        return codec.load(line.data["value"])
    except DefinitionError as unreadable:
        return await journal.block(str(unreadable))


async def _try_step(journal: Journal, line: JournalLine, work: Callable[[], Any], limit: float | None) -> Any:
    attempt = journal.attempt
    key = digest([attempt.task.key, attempt.stage, line.name, line.arguments, line.occurrence])
    outside = current_journal.set(None), current_step.set(RunningStep(key, {}))
    journal.steps_in_flight += 1
    try:
        if limit is None:
            return await call_user_code(work)
        async with asyncio.timeout(limit):
            return await call_user_code(work)
    finally:
        current_journal.reset(outside[0])
        current_step.reset(outside[1])
        journal.steps_in_flight -= 1
        journal.note_change()


def _after_failure(
    journal: Journal, line: JournalLine, error: Exception, policy: RetryPolicy | None
) -> Mapping[str, Json]:
    attempt, failures = journal.attempt, line.data.get("failures", 0) + 1
    attempt.reraise_if_stopped(error)
    if policy is not None and policy.allows(error, failures):
        seconds = attempt.backoff(error, policy, failures, line.name)
        return {"failures": failures, "until": attempt.engine.ledger.clock.now() + seconds}
    try:
        args = freeze_exact(list(error.args), "An error")
    except RepertoryError:
        args = [clean_text(describe(error).partition(": ")[2])]
    return {"error": [[_full_name(each) for each in type(error).__mro__], args]}


def _rebuilt(class_names: Sequence[str], args: Sequence[Json]) -> Exception:
    """A stored failure, as the nearest of its classes that this process has loaded. Nothing is imported."""
    kind: type[Exception] = Exception
    for name in reversed(class_names):
        kind = next((each for each in kind.__subclasses__() if _full_name(each) == name), kind)
    error = Exception.__new__(Exception) if issubclass(kind, BaseExceptionGroup) else kind.__new__(kind)
    error.args = tuple(thaw(args))
    error.add_note("A step raised this in an earlier run of the function.")
    return error


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


async def sleep_for(journal: Journal, seconds: float) -> None:
    await _until(
        journal,
        await _deadline(journal, await journal.claim("a sleep", repr(seconds), whatever_arguments=True), seconds),
    )


async def receive_signal(journal: Journal, name: str, timeout: float | None) -> Json:
    line, task_id = await journal.claim(f"a wait for the signal {name!r}", ""), journal.attempt.task.id

    def take(tx: Draft) -> Mapping[str, Json] | None:
        if (found := take_signal(tx, tx.task(task_id), name, until)) is not None:
            return {"value": found[0]}
        return {"error": "timeout"} if until is not None and until <= tx.now else None

    async def look() -> bool | None:
        await journal.write(line, take)
        return bool(line.data.keys() & {"value", "error"}) or None

    if not line.data.keys() & {"value", "error"}:
        until = None if timeout is None else await _deadline(journal, line, timeout)
        await journal.wait(look, Wanted(until, signal=name), [mail_topic(task_id)])
    if "error" in line.data:
        journal.blame(error := TimeoutError(f"No signal {name!r} came within {timeout} s."), line)
        raise error
    return thaw(line.data["value"])


async def wait_for_work(
    journal: Journal,
    work_id: str,
    topics: Sequence[str],
    query: Callable[[Draft], Result | None],
    timeout: float | None,
) -> Result:
    """The end of a task or a submission is there to be read again, so only a timeout is journalled."""
    ledger = journal.attempt.engine.ledger
    if timeout is None:
        return await journal.wait(partial(ledger.read, query), Wanted(work=work_id), topics)
    line = await journal.claim(f"a wait for {work_id}", "")

    async def look() -> tuple[Result | None] | None:
        answer = await ledger.read(query)
        return None if answer is None and ledger.clock.now() < until else (answer,)

    if "error" not in line.data:
        until = await _deadline(journal, line, timeout)
        (answer,) = await journal.wait(look, Wanted(until, work=work_id), topics)
        if answer is not None:
            return answer
        await journal.write(line, lambda tx: {"error": "timeout"})
    journal.blame(error := TimeoutError(f"The wait ended after {timeout:g} s. The work goes on."), line)
    raise error


async def _deadline(journal: Journal, line: JournalLine, seconds: float) -> float:
    if "until" not in line.data:
        await journal.write(line, lambda tx: {"until": tx.now + min(seconds, 1e11)})
    return float(line.data["until"])


async def _until(journal: Journal, when: float) -> None:
    clock = journal.attempt.engine.ledger.clock

    async def look() -> bool | None:
        return when <= clock.now() or None

    await journal.wait(look, Wanted(when), ())


def _described(function: Callable[..., Any]) -> tuple[str, Codec[Any]]:
    """Its name in a journal, and how its result is stored."""
    while isinstance(function, partial):
        function = function.func
    if not callable(function):
        getattr(function, "close", bool)()
        raise InvalidInput("ctx.step takes a function and its arguments. Write ctx.step(f, x), and not ctx.step(f(x)).")
    name = getattr(function, "__name__", type(function).__name__)
    if name == "<lambda>":
        name = f"lambda using {', '.join(function.__code__.co_names + function.__code__.co_freevars)}"
    try:
        returns = get_type_hints(function, include_extras=True).get("return", Any)
    except (NameError, TypeError):
        returns = Any
    return name, _codec_for(returns, name)


@lru_cache(1024)
def _codec_for(returns: Any, name: str) -> Codec[Any]:
    return Codec(returns, f"The result of the step {name}")


def _captured(function: Callable[..., Any]) -> list[object]:
    """What a partial holds, or the plain values in a closure, count as arguments."""
    if isinstance(function, partial):
        return [*_captured(function.func), *function.args, function.keywords]
    return [each for each in captured_by(function) if isinstance(each, str | int | float | bytes)]


def _comparable(value: object, deps: object) -> Json:
    """Equal for equal values in every process. A client or a connection counts only by its type."""
    if isinstance(value, str | int | float | None):
        return value
    if value is deps:
        return "deps"
    if isinstance(value, Mapping):
        return sorted([repr(_comparable(key, deps)), repr(_comparable(item, deps))] for key, item in value.items())
    if isinstance(value, list | tuple):
        return [_comparable(item, deps) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(_comparable(item, deps)) for item in value)
    if isinstance(value, BaseModel) or is_dataclass(value):
        names = (
            type(value).model_fields
            if isinstance(value, BaseModel)
            else [each.name for each in fields(value) if each.compare]
        )
        return _comparable({name: getattr(value, name) for name in names}, deps)
    if isinstance(value, bytes | date | time | timedelta | Decimal | UUID | PurePath | Enum):
        return repr(value)
    return type(value).__name__
