"""The oracle's own half. The test kit checks what holds for any scenario; this checks what this one must come to."""

from collections import Counter

from repertory.actors import Entry, HandlerFailed, NotFound, Streamed, ToolError, Unanswered
from support.internals import actor_cells

from .trees import Planned
from .workflows import FLOWS
from .world import TALLY

REPORT = "Report from your subagent"
PERMANENT_ACTORS = ["LedgerActor", "RootSupervisor", "Timers"]


def watch(world, harness):
    """Notes what subscribers are shown."""
    tags = {}

    def on_event(event):
        if isinstance(event, Entry):
            world.shown[event.conversation_id].append(event)
        elif isinstance(event, Streamed) and event.replaces:
            tags.pop(event.task_id, None)
        elif isinstance(event, Streamed) and event.channel == "text":
            tag = tags.setdefault(event.task_id, event.text.partition(" ")[0])
            world.streams[tag] = (event.conversation_id, world.streams.get(tag, ("", ""))[1] + event.text)

    return harness.subscribe(on_event)


def stored_transcript(rows, conversation_id, last="~"):
    prefix, fork = f"entry/e{conversation_id[1:]}_", rows[f"conversation/{conversation_id}"].get("fork")
    own = [rows[key] for key in sorted(key for key in rows if key.startswith(prefix)) if rows[key]["id"] <= last]
    return [*(stored_transcript(rows, "c" + fork[1:].rpartition("_")[0], fork) if fork else ()), *own]


async def check_request(ctx, request):
    """The model sees each input since the last cut once and in order, whether its context was cached or loaded."""
    world = ctx.deps
    run = world.rows.get(f"task/{ctx.task_id}", {"abort": True})
    if ctx.summarizing or "abort" in run or run["status"] != "running":  # The news may be on its way.
        return
    inputs, summarized = [], False
    for entry in stored_transcript(world.rows, ctx.conversation_id):
        if entry["kind"] == "reset":
            inputs, summarized = [entry], False
        elif entry["kind"] == "compaction":
            inputs, summarized = [each for each in inputs if each["id"] > entry["data"]["through"]], True
        elif entry["kind"] == "user":
            inputs.append(entry)
    seen = [each.text for each in request.messages if each.role == "user"][summarized:]
    stored = [each["text"] for each in inputs]
    world.expect(seen == stored, f"the model of {ctx.conversation_id} sees {seen}, and the store has {stored}")
    turns = world.rows[f"conversation/{ctx.conversation_id}"].get("usage", {}).get("turns", 0)
    world.expect(turns < world.budgets.get(ctx.conversation_id, turns + 1), f"{ctx.conversation_id} is over budget")


def check_commit(world, batch):
    """Notes the verdicts on held calls, what is pruned, and what a fault cuts short."""
    for key, row in batch.items():
        old = world.rows.get(key)
        if key.startswith("entry/") and row and not old and row["kind"] == "approval_decision":
            call, verdict = row["data"]["approval"], row["data"]["verdict"]
            world.expect(call not in world.verdicts, f"{call} was decided twice")
            world.verdicts[call] = verdict
            world.exercised[f"verdict: {verdict}"] += 1
        elif key.startswith("task/") and old and not row and not world.is_deleted(old["id"]):
            home = f"conversation/c{old['id'][1:].rpartition('_')[0]}"
            if home not in batch:
                world.expect("ended" in old and not old.get("dead_letter"), f"{old} was pruned")
            world.pruned_tasks.add(old["id"])
        elif "/step/" in key and row and row["data"].get("cut_short") and row["name"].startswith("submit"):
            world.cut_short.add(row["data"]["value"])


def check_acknowledged(world):
    for text, (conversation_id, submission_id) in world.acknowledged.items():
        if world.is_deleted(conversation_id):
            erased = world.pruned_conversations or (world.erased and conversation_id in world.forks)
            assert erased or conversation_id in world.condemned.values(), f"{conversation_id} was lost"
        else:
            assert f"submission/{submission_id}" in world.rows, f"{text} was lost"


def check_at_rest(world, harness):
    """With all work parked or over, no conversation or task has an actor."""
    assert sorted(type(cell.actor).__name__ for cell in actor_cells(harness)) == PERMANENT_ACTORS
    world.exercised["at rest"] += 1


async def check_the_end(world, harness):
    infos = {each.id: each async for each in harness.conversations()}
    own = {}
    for info in infos.values():
        chat = await harness.conversation(info.id)
        entries = [each async for each in chat.entries()]
        own[info.id] = [each for each in entries if each.conversation_id == info.id]
        assert (await chat.document(TALLY)).marks == texts(entries, "tally"), f"The document of {info.id} is astray"
        check_transcript(world, info, own[info.id])
        below = sum(each.tree_usage.turns for each in infos.values() if each.parent_id == info.id)
        of_deleted = info.tree_usage.turns - info.usage.turns - below
        assert of_deleted == 0 or (of_deleted > 0 and world.condemned), f"The usage of {info.id} does not add up"
    check_submissions(world, own)
    check_tasks(world, own)
    await world.bookkeeper.check_the_end(world, harness)
    for conversation_id, mark in world.marks:
        assert world.is_deleted(conversation_id) or mark in texts(own[conversation_id], "tally"), f"{mark} was lost"
    for tag, (conversation_id, shown) in world.streams.items():
        if tag not in world.failed_streams and not world.is_deleted(conversation_id):
            kept = texts(own[conversation_id], "assistant")
            assert any(each.startswith(shown) for each in kept), f"{shown!r} was shown, and is not in the transcript"
    assert all(count == 1 for count in world.charges.values()), f"An unsafe effect was repeated: {world.charges}"
    for report in world.trial.reports:
        world.exercised[f"report: {report.kind}"] += 1
        missed = isinstance(report.error, NotFound) and world.condemned
        decided = report.kind == "restart_limit" or (report.kind in ("failed", "restarted") and report.error is None)
        decided |= report.task_id in world.foreman.crews and "reached its limit" in report.message
        assert isinstance(report.error, Planned | Unanswered | HandlerFailed | ToolError) or missed or decided, report


def texts(entries, kind):
    return [each.text for each in entries if each.kind == kind]


def check_transcript(world, info, entries):
    shown = world.shown[info.id]
    ids = {each.id for each in shown}
    assert [each for each in entries if each.id in ids] == shown, f"{info.id} was shown otherwise than it is stored"
    repeatable = {world.rows.get(f"submission/{each}", {}).get("entry") for each in world.cut_short}
    unique = [each for each in entries if each.id not in repeatable]
    for kind in ("user", "tally", "ended", "delivered"):
        twice = [text for text, count in Counter(texts(unique, kind)).items() if count > 1 and REPORT not in text]
        assert not twice, f"{info.id} has the {kind} entries {twice} twice"
    answers = [each for each in entries if each.kind == "assistant" and each.error is None]
    assert info.usage.turns == len(answers)
    calls = {call["id"]: call for each in answers for call in each.data.get("calls", ())}
    results = [each for each in entries if each.kind == "tool_result"]
    assert sorted(each.data["call"] for each in results) == sorted(calls), f"Calls and results of {info.id} differ"
    for result in results:
        call = calls[result.data["call"]]
        if result.error == "tool_error" and "plan" in call["arguments"]:
            causes = ["Planned", "Unanswered", "Superseded"] + ["NotFound"] * len(world.condemned)
            assert any(each in result.text for each in causes), result
        if call["name"] == "charge" and result.error in (None, "blocked"):
            assert world.charges[call["arguments"]["plan"]["tag"]] == (result.error is None), result
    check_reports(world, info, calls, results, [each for each in texts(entries, "user") if REPORT in each])
    world.exercised.update(f"entry: {each.kind} {each.error or ''}".strip() for each in entries)


def check_reports(world, info, calls, results, reports):
    """A background subagent reports at most once for each job, and no answer of its comes twice."""
    names = [calls[each.data["call"]]["name"] for each in results]
    world.exercised.update(f"tool: {name}" for name, each in zip(names, results, strict=True) if not each.error)
    world.exercised["subagent's report"] += len(reports)
    assert len(reports) <= names.count("spawn_subagent") + names.count("message_subagent"), f"{info.id}: {reports}"
    answers = [each for each in reports if "\nanswer" in each]
    assert len(set(answers)) == len(answers), f"{info.id} got a report twice: {answers}"


def check_submissions(world, own):
    last_placed = {}
    for row in records(world, "submission/"):
        assert row["status"] in ("done", "unanswered"), f"{row} never settled"
        assert row.get("reason") != "faulted", row
        world.exercised[f"submission: {row.get('reason', 'done')}"] += 1
        if "entry" in row and row.get("lane") != "write":
            lane = (row["id"].rpartition("_")[0], row.get("lane"))
            assert last_placed.get(lane, "") < row["entry"], f"{row['id']} was placed ahead of an older input"
            last_placed[lane] = row["entry"]
            assert row["status"] != "done" or row["answer"] > row["entry"], f"{row} was answered before it was asked"
    for text, (conversation_id, submission_id) in world.acknowledged.items():
        if not world.is_deleted(conversation_id):
            row, entries = world.rows[f"submission/{submission_id}"], own[conversation_id]
            assert [each.id for each in entries if each.text == text] == ([row["entry"]] if "entry" in row else [])
            assert "entry" in row or row["reason"] == "aborted", row
            if submission_id in world.deliveries and submission_id not in texts(entries, "delivered"):
                given_up = [
                    each
                    for each in records(world, "task/")
                    if each["kind"] == "deliver" and each["outcome"] == "faulted"
                ]
                excused = world.pruned_tasks or any(each["result"] == "restart_limit" for each in given_up)
                assert excused, f"{text} was never delivered"


def check_tasks(world, own):
    ended = {text for entries in own.values() for text in texts(entries, "ended")}
    for row in records(world, "task/"):
        assert row["status"] == "terminal", row
        world.exercised[f"task: {row['kind'].removeprefix('repertory.')} {row['outcome']}"] += 1
        if row["kind"] == "node":
            planned = "so planned" in (row.get("result"), row.get("error"))
            assert (row["id"] in ended) == planned, f"The last step of {row} and its writes were parted"
            assert row["outcome"] != "aborted" or row["id"] in world.handled_aborts, f"{row} never cleaned up"
        for task_id, value in world.signals_delivered:
            if task_id == row["id"] and row["outcome"] == "completed" and row["kind"] not in FLOWS:
                assert value in world.signals_heard, f"{value} was delivered to {task_id}, which never heard it"
        if "owner" in row and row["owner"] not in world.pruned_tasks:
            assert row["ended"] <= world.rows[f"task/{row['owner']}"]["ended"], f"{row} outlived its owner"


def records(world, family):
    """In the order of their ids."""
    rows = (row for key, row in sorted(world.rows.items()) if key.startswith(family))
    return [row for row in rows if not world.is_deleted(row["id"])]
