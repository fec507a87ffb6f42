"""The kept stores hold all that today's code can store. When one of these fails, extend story.py and make a new set."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import get_args

import pytest

from repertory.storage import keys, records
from support.stored import FAMILIES, STORED_FIELDS

from . import make
from .make import SETS

ROOT = Path(__file__).parents[2]


def rows_in(*folders):
    files = [file for each in folders for file in (each / "export.jsonl", *each.glob("unfinished-import/*.jsonl"))]
    lines = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
    return [(each["key"], each["value"]) for each in lines if "key" in each]


def stored_values(rows):
    """For each family of records and each field, the values that it has."""
    values = defaultdict(lambda: defaultdict(list))
    for key, body in rows:
        if keys.family(key) in records.RECORDS:
            for name, value in body.items():
                values[keys.family(key)][name].append(value)
    return values


def kinds_in(rows):
    """The families of keys, and the fields of records that hold something."""
    used = {(family, name) for family, named in stored_values(rows).items() for name in named if any(named[name])}
    return {keys.family(key) for key, _ in rows} | used


def test_every_family_of_keys_and_every_field_is_kept():
    stored = {(family, name) for family, names in STORED_FIELDS.items() for name in names}
    assert (FAMILIES | stored) - kinds_in(rows_in(*SETS)) == {("task", "numbered_calls")}  # Only a migration sets it.


@pytest.mark.parametrize(
    ("family", "field", "wanted"),
    [
        ("task", "status", get_args(records.TaskStatus)),
        ("task", "outcome", get_args(records.Outcome)),
        ("task", "abort", ("marked", "handling")),
        (
            "task",
            "kind",
            ("repertory.run", "repertory.tool", "repertory.compaction", records.MESSAGE, records.SCHEDULE),
        ),
        ("task", "phase", ("check", "execute", "refused")),
        ("submission", "status", get_args(records.SubmissionStatus)),
        ("submission", "lane", set(get_args(records.Lane)) - {"follow_up"}),  # A default is not stored.
        ("document", "fork", set(get_args(records.ForkPolicy)) - {"current"}),
        ("entry", "kind", ("user", "assistant", "tool_result", "system", "reset", "compaction")),
    ],
)
def test_every_choice_of_a_field_is_kept(family, field, wanted):
    assert set(wanted) <= set(stored_values(rows_in(*SETS))[family][field])


def test_every_purpose_of_a_memo_and_every_edit_of_a_document_is_kept():
    rows = rows_in(*SETS)
    listed = re.search(r"The purposes are (.*)", (ROOT / "docs/formats.md").read_text())[1]
    assert {key.split("/")[2] for key, _ in rows if keys.family(key) == "memo"} >= set(re.findall(r"`(\w+)`", listed))
    edits = [edit for changes in stored_values(rows)["revision"]["changes"] for edit in changes]
    kinds = {(edit[0], type(edit[-1])) for edit in edits}
    assert kinds >= {("set", float), ("delete", list), ("splice", list), ("splice", str)}


def test_todays_formats_have_a_set():
    assert make.format_numbers() in [json.loads((each / "expected.json").read_text())["formats"] for each in SETS]


async def test_the_script_still_works_and_stores_no_new_kind_of_row(tmp_path, postgres_server):
    await make.write_set(tmp_path, postgres_server)
    assert kinds_in(rows_in(tmp_path)) <= kinds_in(rows_in(*SETS))
    assert {each.name for each in tmp_path.iterdir()} == {each.name for each in SETS[-1].iterdir()}


def test_the_script_leaves_a_kept_set_alone(capsys):
    before = (SETS[0] / "export.jsonl").read_bytes()
    with pytest.raises(SystemExit):
        make.main([SETS[0].name])
    assert "--overwrite" in capsys.readouterr().err
    assert (SETS[0] / "export.jsonl").read_bytes() == before
