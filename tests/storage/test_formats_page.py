import re
from pathlib import Path

from support.stored import FAMILIES, STORED_FIELDS

PAGE = (Path(__file__).parents[2] / "docs/formats.md").read_text()


def table(heading):
    rows = PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0].splitlines()
    return [[re.findall(r"`(\w+)", cell) for cell in row.split("|")[1:3]] for row in rows if row.startswith("| ")]


def test_the_page_lists_every_stored_field_and_no_other():
    listed, family = {}, None
    for record, names in table("Records")[1:]:
        family = record[0] if record else family
        listed.setdefault(family, set()).update(names)
    assert listed == STORED_FIELDS


def test_the_page_lists_every_family_of_keys():
    assert {family for listed, _ in table("Rows") for family in listed} == FAMILIES
