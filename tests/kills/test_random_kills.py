"""Real SIGKILLs at random moments. REPERTORY_KILL_SEED chooses other moments."""

import asyncio
import json
import os
import sys
from collections import defaultdict
from contextlib import suppress

import pytest
from kills import victim

from repertory.actors import Harness
from repertory.storage import opened, storage_for, verify


@pytest.fixture(params=["sqlite", "jsonl", "postgres"])
def store(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return f"jsonl:{tmp_path / 'store'}" if request.param == "jsonl" else str(tmp_path / "store.db")


def read_log(path):
    """For each kind of fact and its subject, the details of each time that it was noted."""
    facts = defaultdict(lambda: defaultdict(list))
    for line in path.read_text().splitlines():
        with suppress(json.JSONDecodeError):
            kind, subject, *details = json.loads(line)
            facts[kind][subject].append(details[0] if details else None)
    return facts


async def test_every_input_is_answered_once_and_no_unsafe_call_starts_twice(store, tmp_path):
    seed = os.environ.get("REPERTORY_KILL_SEED", "1")
    process = await asyncio.create_subprocess_exec(sys.executable, victim.__file__, store, tmp_path / "log", seed)
    assert await process.wait() == 0
    facts = read_log(tmp_path / "log")

    async with opened(storage_for(store, read_only=True)) as storage:
        assert await verify(storage) == []

    stored, errors, subagents = {}, [], 0
    async with Harness(store, resume=False, lock_timeout=60) as harness:
        assert await harness.inspect() == []
        async for info in harness.conversations():
            chat = await harness.conversation(info.id)
            entries = [each async for each in chat.entries()]
            stored |= {each.id: each.text for each in entries}
            errors += [each.error for each in entries if each.error]
            subagents += info.parent_id is not None
            inputs = [entries[0].text] if info.parent_id else [f"{info.name}/{n}" for n in range(victim.INPUTS)]
            check_transcript([each for each in entries if each.error != "aborted"], inputs, facts)
            assert await chat.document(victim.TALLY) == inputs

        assert len(facts["acknowledged"]) == victim.CONVERSATIONS * victim.INPUTS
        for text, ids in facts["acknowledged"].items():
            answer = await (await harness.submission(ids[0])).info()
            assert (set(ids), answer.status, answer.text) == ({ids[0]}, "done", f"answer to {text}")
            assert set(facts["answered"][text]) <= {answer.entry_id}

    assert subagents == victim.CONVERSATIONS // 10
    assert {entry_id: [stored.get(entry_id)] for entry_id in facts["shown"]} == facts["shown"]
    # The kills did hit tools of both kinds, and streams.
    assert set(errors) == {"interrupted", "aborted"}
    assert any(len(keys) > 1 for keys in facts["count"].values())


def check_transcript(entries, inputs, facts):
    for text in inputs:
        asked, calls, *entries = entries
        count = len(calls.data["calls"])
        results, answer, entries = entries[:count], entries[count], entries[count + 1 :]
        assert (asked.kind, asked.text, answer.kind, answer.text) == ("user", text, "assistant", f"answer to {text}")
        assert sorted(each.data["call"] for each in results) == sorted(each["id"] for each in calls.data["calls"])
        for result in results:
            if result.data["name"] == "charge":
                starts = len(facts["charge"][text])
                assert (result.error, starts) in [(None, 1), ("interrupted", 1), ("interrupted", 0)]
            else:
                assert result.text == {"count": "counted", "delegate": f"answer to below {text}"}[result.data["name"]]
        assert len(set(facts["count"][text])) == 1
    assert entries == []
