import re
from dataclasses import fields
from pathlib import Path

from repertory.storage import keys
from repertory.storage.records import RECORDS

PAGE = (Path(__file__).parents[2] / "docs/formats.md").read_text()


def table(heading):
    rows = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0].splitlines()
    return [[re.findall(r"`(\w+)", cell) for cell in row.split("|")[1:3]] for row in rows if row.startswith("| ")]


def test_the_page_lists_every_stored_field_and_no_other():
    listed, family = {}, None
    for record, names in table("Records")[1:]:
        family = record[0] if record else family
        listed.setdefault(family, set()).update(names)
    assert listed == {
        family: {each.name for each in fields(record) if each.metadata.get("stored", True)}
        for family, record in RECORDS.items()
    }


def test_the_page_lists_every_family_of_keys():
    families = set(re.findall(r'"([a-z]+)/', Path(keys.__file__).read_text())) | {
        keys.CLOCK,
        keys.RECLAIM,
        keys.GUARDS,
        "importing",
    }
    assert {family for listed, _ in table("Rows") for family in listed} == families
