"""A program that follows a release's user docs keeps working: surface.txt lists what they show."""

import os
from pathlib import Path

import pytest

from support.surface import is_shown, public_modules, surface

SNAPSHOT = Path(__file__).with_name("surface.txt")
REGENERATE = "UPDATE_SURFACE=1 pytest tests/project/test_surface.py"


def text_of(facts, depth=0):
    return "".join(f"{'  ' * depth}{fact}\n{text_of(below, depth + 1)}" for fact, below in facts.items())


def facts_in(text):
    path = [{}]
    for line in filter(str.strip, text.splitlines()):
        fact = line.lstrip()
        del path[(len(line) - len(fact)) // 2 + 1 :]
        path.append(path[-1].setdefault(fact, {}))
    return path[0]


def missing(facts, other, above=()):
    """The topmost facts that the other tree lacks, each with those above it."""
    for fact, below in facts.items():
        yield from missing(below, other[fact], (*above, fact)) if fact in other else [(*above, fact)]


def differences(promised, present):
    """What breaks the promise, and what only adds to it."""
    broken, added = [f"- {' > '.join(each)}" for each in missing(promised, present)], []
    for each in missing(present, promised):
        (broken if each[-1].startswith("required ") else added).append(f"+ {' > '.join(each)}")
    return broken, added


def test_the_public_surface_is_the_promised_one():
    present = surface()
    if os.environ.get("UPDATE_SURFACE"):
        SNAPSHOT.write_text(text_of(present))
    broken, added = differences(facts_in(SNAPSHOT.read_text()), present)
    report = []
    if broken:
        report += ["Removed, changed or newly required. This BREAKS programs that follow the manual:", *broken]
        report += ["Break them only where users gain, and give the upgrade step in CHANGELOG.md.", ""]
    if added:
        report += ["Added. This breaks nothing, and is promised from the next release on:", *added, ""]
    if report:
        pytest.fail("\n".join([*report, f"To accept it, run this and commit {SNAPSHOT.name}: {REGENERATE}"]), False)


def test_every_exported_name_is_shown_in_the_manual():
    hidden = [f"{each.__name__}.{name}" for each in public_modules() for name in each.__all__ if not is_shown(name)]
    assert hidden == [], "Document these where users need them, or take them out of __all__."


@pytest.mark.parametrize(
    ("now", "broken", "added"),
    [
        ("def f\n  parameter a: int = 1\n  parameter b: int = 1", [], ["+ def f > parameter b: int = 1"]),
        ("def f\n  parameter a: int = 1\n  required parameter b: int", ["+ def f > required parameter b: int"], []),
        ("def f\n  parameter a: int = 2", ["- def f > parameter a: int = 1"], ["+ def f > parameter a: int = 2"]),
        ("def g\n  required parameter a: int", ["- def f"], ["+ def g"]),
    ],
)
def test_a_break_is_told_from_an_addition(now, broken, added):
    assert differences(facts_in("def f\n  parameter a: int = 1"), facts_in(now)) == (broken, added)
