"""What a function does through its journal: steps, sleeps, and waits for signals and for other work."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from pathlib import PurePath
from types import FunctionType
from typing import Any, TypeVar, get_type_hints
from uuid import UUID
from weakref import WeakKeyDictionary

from pydantic import BaseModel

from ...storage import Json, StorageError
from ...storage.records import MESSAGE
from ...storage.values import thaw
from ..definitions.retries import RetryPolicy
from ..definitions.typed import Codec
from ..errors import DefinitionError, HarnessClosed, HarnessPoisoned, InvalidInput, Superseded
from ..ledger.draft import Draft
from ..system.clock import LONGEST_WAIT
from ..system.effects import call_user_code
from ..tasks.waits import mail_topic, put_back_signal, take_signal
from ..views.infos import TaskInfo, task_info
from .failures import STEP, raise_failure, stored_error, wait_for_name
from .journal import Journal, OpenCall, Wanted, current_journal
from .lines import JournalLine
from .once import RunningStep, captured_by, current_step, digest

Result = TypeVar("Result")

_descriptions: WeakKeyDictionary[object, tuple[str, Codec[Any]]] = WeakKeyDictionary()


async def run_step(
    journal: Journal,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    key: str | None,
    policy: RetryPolicy | None,
) -> Any:
    name, codec = _described(function)
    deps = journal.attempt.engine.config.deps()
    arguments = _digest_of(name, [*_captured(function), *args], kwargs, deps) if key is None else ""
    error: BaseException | None = None

    async def work(call: OpenCall) -> None:
        nonlocal error
        line, limit = call.line, policy.timeout if policy else None
        outcome: Mapping[str, Json]
        if line.number is None and arguments:
            # So that a rerun with other arguments is noticed, even if this one is cut off.
            await journal.write(call, lambda tx: {})
        while not line.has_outcome:
            if "until" in line.data:
                await _until(journal, line.data["until"])
            try:
                value = await _try_step(journal, line, call_user_code(function, *args, **kwargs), limit)
                outcome = {"value": codec.dump(value)}
            except Exception as raised:
                error, outcome = raised, _after_failure(journal, line, raised, policy)
            await journal.write(call, lambda tx: outcome)  # noqa: B023

    line = await journal.call(STEP + (name if key is None else f"with the key {key!r}"), arguments, work)
    raise_failure(journal, line, error)
    try:
        return codec.load(line.data["value"])
    except DefinitionError as unreadable:
        return await journal.block(str(unreadable))


async def _try_step(journal: Journal, line: JournalLine, work: Awaitable[Any], limit: float | None) -> Any:
    attempt = journal.attempt
    identity = attempt.task.key, attempt.stage, line.name, line.arguments, line.occurrence
    outside = current_journal.set(None), current_step.set(RunningStep(identity, {}))
    try:
        if limit is None:
            return await work
        async with asyncio.timeout(limit):
            return await work
    finally:
        current_journal.reset(outside[0])
        current_step.reset(outside[1])


def _after_failure(
    journal: Journal, line: JournalLine, error: Exception, policy: RetryPolicy | None
) -> Mapping[str, Json]:
    attempt, failures = journal.attempt, line.data.get("failures", 0) + 1
    attempt.reraise_if_stopped(error)
    if policy is not None and policy.allows(error, failures):
        seconds = attempt.backoff(error, policy, failures, line.name)
        return {"failures": failures, "until": attempt.engine.ledger.clock.now() + seconds}
    return stored_error(error)


async def sleep_for(journal: Journal, seconds: float) -> None:
    loop, clock = asyncio.get_running_loop(), journal.attempt.engine.ledger.clock

    async def work(call: OpenCall) -> None:
        await _until(journal, until := await _deadline(journal, call, seconds))
        if journal.is_ordered(call):
            # After a long stop, signals that came go first, and then sleeps in the order of their ends.
            loop.call_at(loop.time() + until - clock.now(), (due := asyncio.Event()).set)
            await due.wait()
            await journal.write(call, lambda tx: {"value": None})

    journal.has_waited = True
    await journal.call("a sleep", repr(seconds), work, whatever_arguments=True)


async def receive_signal(journal: Journal, name: str, timeout: float | None) -> Json:
    task_id, silence = journal.attempt.task.id, TimeoutError(f"No signal {name!r} came within {timeout} s.")

    async def work(call: OpenCall) -> None:
        until = None if timeout is None else await _deadline(journal, call, timeout)

        def take(tx: Draft) -> Mapping[str, Json] | None:
            if (found := take_signal(tx, tx.task(task_id), name, until)) is not None:
                return {"value": found[0]}
            return stored_error(silence) if until is not None and until <= tx.now else None

        async def look() -> bool | None:
            await journal.write(call, take)
            return call.line.has_outcome or None

        await journal.wait(look, Wanted(until, signal=name), [mail_topic(task_id)])

    def put_back(tx: Draft, value: Json) -> None:
        put_back_signal(tx, task_id, name, value)

    journal.has_waited = True
    line = await journal.call(f"a wait for the signal {name!r}", "", work, undo=put_back)
    raise_failure(journal, line, silence)
    return thaw(line.data["value"])


async def wait_for_work(
    journal: Journal,
    work_id: str,
    topics: Sequence[str],
    query: Callable[[Draft], Result | None],
    timeout: float | None,
) -> Result:
    """The end of a task or a submission is there to be read again, so only a failure is always journalled."""
    ledger = journal.attempt.engine.ledger
    answer: Any = None

    async def work(call: OpenCall) -> None:
        nonlocal answer
        until = None if timeout is None else await _deadline(journal, call, timeout)

        async def look() -> Result | None:
            found = await ledger.read(query)
            if found is None and until is not None and until <= ledger.clock.now():
                raise TimeoutError(f"The wait ended after {timeout:g} s. The work goes on.")
            return found

        answer = await journal.wait(look, Wanted(until, work=work_id), topics)
        if (fault := _fault_in(answer)) is not None or journal.is_ordered(call):
            await journal.write(call, lambda tx: fault or {"value": None})

    async def reread(line: JournalLine) -> None:
        nonlocal answer
        if "fault" in line.data:  # It may have been retried since.
            now = await ledger.read(lambda tx: task_info(journal.attempt.engine, tx.task(work_id)))
            answer = replace(now, **line.data["fault"])
        elif "value" in line.data:
            answer = await ledger.read(query)

    await call_or_fail(journal, wait_for_name(work_id), "", work, reread=reread)
    result: Result = answer
    return result


def _fault_in(answer: object) -> Mapping[str, Json] | None:
    if not isinstance(answer, TaskInfo):
        return None
    if answer.outcome == "faulted" or (answer.kind == MESSAGE and answer.outcome != "completed"):
        ending = {name: getattr(answer, name) for name in ("status", "outcome", "result", "error")}
        return {"fault": ending, "asked": answer.kind == MESSAGE}
    return None


async def call_or_fail(
    journal: Journal, name: str, arguments: str, work: Callable[[OpenCall], Awaitable[None]], **options: Any
) -> JournalLine:
    """A call whose refusal is stored too, since a rerun must take the same branch even if the cause has passed."""
    error: Exception | None = None

    async def contained(call: OpenCall) -> None:
        nonlocal error
        try:
            await work(call)
        except (StorageError, Superseded, HarnessClosed, HarnessPoisoned):
            raise
        except Exception as raised:
            error, outcome = raised, stored_error(raised)
            await journal.write(call, lambda tx: outcome)

    line = await journal.call(name, arguments, contained, **options)
    raise_failure(journal, line, error)
    return line


async def _deadline(journal: Journal, call: OpenCall, seconds: float) -> float:
    if "until" not in call.line.data:
        await journal.write(call, lambda tx: {"until": tx.now + min(seconds, LONGEST_WAIT)})
    return float(call.line.data["until"])


async def _until(journal: Journal, when: float) -> None:
    clock = journal.attempt.engine.ledger.clock

    async def look() -> bool | None:
        return when <= clock.now() or None

    await journal.wait(look, Wanted(when), ())


def _described(function: Callable[..., Any]) -> tuple[str, Codec[Any]]:
    """Its name in a journal, and how its result is stored."""
    while isinstance(function, partial):
        function = function.func
    if type(plain := getattr(function, "__func__", function)) is not FunctionType:
        return _description_of(function)
    if (known := _descriptions.get(plain)) is None:
        known = _descriptions[plain] = _description_of(plain)
    return known


def _description_of(function: Callable[..., Any]) -> tuple[str, Codec[Any]]:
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
    try:
        return name, _codec_for(returns, name)
    except TypeError:  # What is in an `Annotated` need not be hashable.
        return name, _codec_for.__wrapped__(returns, name)


@lru_cache(1024)
def _codec_for(returns: Any, name: str) -> Codec[Any]:
    return Codec(returns, f"The result of the step {name}")


def _captured(function: Callable[..., Any]) -> list[object]:
    """What a partial holds, or the plain values in a closure, count as arguments."""
    if isinstance(function, partial):
        return [*_captured(function.func), *function.args, function.keywords]
    return [each for each in captured_by(function) if isinstance(each, str | int | float | bytes)]


def _digest_of(name: str, args: Sequence[object], kwargs: Mapping[str, object], deps: object) -> str:
    try:
        return digest(_comparable([*args, kwargs], deps)) if args or kwargs else ""
    except RecursionError:
        raise InvalidInput(
            f"An argument of the step {name} holds itself or nests too deeply, so a rerun could not recognize the "
            "step by it. Give the step a key=, or pass it an id."
        ) from None


def _comparable(value: object, deps: object) -> Json:
    """Equal for equal values in every process. A client or a connection counts only by its type."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if value is deps:
        return "deps"
    if isinstance(value, (list, tuple)):
        return [_comparable(item, deps) for item in value]
    if isinstance(value, (dict, Mapping)):
        return sorted([repr(_comparable(key, deps)), repr(_comparable(item, deps))] for key, item in value.items())
    if isinstance(value, set | frozenset):
        return sorted(repr(_comparable(item, deps)) for item in value)
    if isinstance(value, BaseModel) or (is_dataclass(value) and not isinstance(value, type)):
        names = (
            type(value).model_fields
            if isinstance(value, BaseModel)
            else [each.name for each in fields(value) if each.compare]
        )
        return _comparable({name: getattr(value, name) for name in names}, deps)
    if isinstance(value, bytes | bytearray | type | date | time | timedelta | Decimal | UUID | PurePath | Enum):
        return repr(value)
    return type(value).__name__
