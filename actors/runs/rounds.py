"""A round: the calls of one response become tasks, and their results come back to the run."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from ...storage import Json
from ...storage.records import TaskRecord
from ...storage.values import EMPTY, MAX_VALUE_BYTES, FrozenDict, FrozenList, clean_text, freeze, pack
from ..conversations.events import ToolStarted
from ..conversations.records import append_entry
from ..conversations.states import Calling, CallState, Run, call_in, new_call, run_of
from ..definitions.arguments import as_meant
from ..definitions.extension import InvalidArguments, Tool, ToolResult
from ..definitions.model import Call, Response
from ..definitions.registry import AgentCode
from ..engine import Attempt, Decision
from ..ledger.draft import Draft
from ..tasks.lifecycle import move
from ..tasks.tree import Tree
from .tool_results import failure, result_data


def start_round(attempt: Attempt, response: Response, record: Callable[..., tuple[Run, str]]) -> Decision:
    """`record(tx, task, calls=)` stores the response, and gives the run's state and the entry's id."""
    last, hooks, tree = response.calls[-1], attempt.code.hooks, attempt.engine.tree
    calls = [_as_meant(attempt.code, each, cut_off=response.truncated and each is last) for each in response.calls]
    calls = list(_within_limit(calls))
    refusals = [result_data(refused) if refused else None for refused in (refusal(attempt, each) for each in calls)]
    digest = hashlib.blake2b(pack([(each.name, each.arguments) for each in calls]), digest_size=8).hexdigest()

    def decide(tx: Draft, task: TaskRecord) -> None:
        named = [Call(each.name, each.arguments, "call_" + tx.new_id("e", task.conversation)[1:]) for each in calls]
        run, entry_id = record(tx, task, calls=FrozenList(map(_call_data, named)))
        run.last_calls, run.repeats = digest, run.repeats if run.last_calls == digest else 0
        run.phase = calling = Calling(entry_id, len(named))
        started = []
        # Refusals, a hook's among them, come before any tool's result, and in the order of the calls.
        pairs = list(zip(named, refusals, strict=True))
        for call, refused in pairs if hooks["before_tool"] else sorted(pairs, key=lambda pair: not pair[1]):
            if refused and not (hooks["before_tool"] or hooks["after_tool"]):
                _append_result(tx, task.conversation, call, refused)
                calling.failing += 1
            else:
                started.append(tree.create(tx, _task_for(tx, task, calling, attempt.code, call, refused)).id)
        run.save(task)
        tree.wait(tx, task, started, "all_settled")

    return decide


def _task_for(
    tx: Draft, run: TaskRecord, calling: Calling, code: AgentCode, call: Call, refused: Mapping[str, Json] | None
) -> TaskRecord:
    """With no hook to ask and no call to wait for, it has its intent at once."""
    task = new_call(tx, run, replace(call, arguments=EMPTY) if isinstance(call.arguments, str) else call)
    if refused:
        task.phase = "refused"
        CallState(error=refused["error"], message=refused["text"]).save(task)
        return task
    tool = code.tools[call.name]
    if tool.in_order and calling.in_order:
        move(task, "sleep")
        task.sleep = {"after": calling.in_order[-1]}
    elif not code.hooks["before_tool"]:
        record_intent(tx, task, tool)
    if tool.in_order:
        calling.in_order = [*calling.in_order, task.id]
    return task


def record_intent(tx: Draft, task: TaskRecord, tool: Tool) -> None:
    task.phase = "execute"
    CallState(replay=tool.replay, queued=tool.isolation is not None and tool.replay == "unsafe").save(task)
    tx.events.append(ToolStarted(task.conversation, task.id, task.input["id"], tool.name))


def hand_in(tree: Tree, tx: Draft, call: TaskRecord, result: Mapping[str, Json]) -> None:
    """Gives a call's result to its run, and lets the call that waited for it begin."""
    _append_result(tx, call.conversation, call_in(call), result)
    run = Run.of(task := tx.edit_task(run_of(call)))
    calling = run.phase
    assert isinstance(calling, Calling)
    calling.note_result(call.id, result)
    run.save(task)
    if calling.in_order and "after" in (tx.task(calling.in_order[0]).sleep or EMPTY):
        tree.wake(tx, tx.edit_task(calling.in_order[0]), None)


def refusal(attempt: Attempt, call: Call) -> ToolResult | None:
    """Why a call cannot run as it stands."""
    tool = attempt.code.tools.get(call.name)
    if tool is None:
        offered = ", ".join(attempt.code.tools) or "none"
        return failure("tool_unavailable", f"The tool {call.name} is not available. Available tools: {offered}.")
    if isinstance(call.arguments, str):
        return failure("invalid_arguments", f"The arguments for {call.name} were not used: {call.arguments}")
    try:
        tool.bind(None, call.arguments)
    except InvalidArguments as error:
        problems = str(error)
    except Exception as error:
        problems = attempt.reported("tool", f"check of {call.name}'s arguments", error)
    else:
        return None
    return failure("invalid_arguments", f"Invalid arguments for {call.name}: {problems}")


def _as_meant(code: AgentCode, call: Call, *, cut_off: bool) -> Call:
    """This comes before any hook or record sees the call, so that a guard judges what will run."""
    name, arguments = clean_text(call.name), _parse_arguments(call.arguments, cut_off=cut_off)
    if name in code.tools and not isinstance(arguments, str):
        arguments = as_meant(arguments, code.tools[name].parameters)
    return Call(name, arguments)


def _parse_arguments(arguments: Mapping[str, Json] | str, *, cut_off: bool) -> Mapping[str, Json] | str:
    """A call's arguments as stored, or what is wrong with them. What is missing is never made up."""
    if cut_off:
        return "the response was cut off by the output limit. Make the call again, shorter."
    try:
        parsed = (json.loads(arguments) if arguments.strip() else None) if isinstance(arguments, str) else arguments
        if isinstance(parsed, str) and parsed.startswith("{"):  # Some servers encode them twice.
            parsed = json.loads(parsed)
        if parsed is None:
            return EMPTY
        if not isinstance(parsed, (dict, Mapping)):
            return "they must be a JSON object."
        frozen: Mapping[str, Json] = freeze(parsed, "The object")
    except Exception as error:
        return f"they are not valid JSON ({error})."
    return frozen


def _within_limit(calls: Iterable[Call]) -> Iterator[Call]:
    """One entry holds the arguments of them all."""
    room = MAX_VALUE_BYTES
    for call in calls:
        if (size := len(pack(_call_data(call)))) > room:
            yield Call(call.name, "one response cannot hold so much. Make this call again, by itself.")
        else:
            room -= size
            yield call


def _call_data(call: Call) -> Mapping[str, Json]:
    # Arguments that could not be read are stored as none, so that later requests hold valid JSON.
    return FrozenDict(
        id=call.id, name=call.name, arguments=EMPTY if isinstance(call.arguments, str) else call.arguments
    )


def _append_result(tx: Draft, conversation_id: str, call: Call, result: Mapping[str, Json]) -> None:
    extras = {name: result[name] for name in ("details", "images", "files") if name in result}
    data = FrozenDict(call=call.id, name=call.name, **extras)
    append_entry(tx, conversation_id, "tool_result", result["text"], result.get("error"), data)
