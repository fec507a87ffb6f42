"""The difference between two values turns the one into the other, and is small when the edit is."""

import copy
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from repertory.actors import apply_ops
from repertory.storage.values import freeze, pack, thaw, unpack
from support.internals import difference

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)

# Few distinct values, so that two draws have much in common. True, 1 and 1.0 are equal to Python, and not in a store.
scalars = st.sampled_from([None, True, False, 0, 1, 1.0, 0.0, -0.0, "", "a"])
long_texts = st.lists(st.sampled_from(["a" * 40, "b", "/", "../", "\0", "é", "😀"]), max_size=8).map("".join)
values = st.recursive(
    scalars | long_texts,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from(["a", "b", "0", ""]), inner),
    max_leaves=10,
)


def edited(value, luck):
    if isinstance(value, dict):
        items = [(key, edited(each, luck)) for key, each in value.items() if luck.random() < 0.8]
        items.insert(luck.randint(0, len(items)), (luck.choice("abz"), 1))
        return dict(items)
    if isinstance(value, list | str):
        start, end = sorted(luck.randint(0, len(value)) for _ in range(2))
        value = value if isinstance(value, str) else [edited(each, luck) for each in value]
        return value[:start] + value[end:][: luck.randrange(3)] + value[luck.choice((start, end)) :]
    return value


def check_round_trip(old, new):
    frozen = freeze(old), freeze(new)
    stored = unpack(pack(list(difference(*frozen))))
    assert json.dumps(apply_ops(copy.deepcopy(old), thaw(stored))) == json.dumps(new)
    assert bool(stored) == (json.dumps(old) != json.dumps(new))
    assert json.dumps(frozen) == json.dumps((old, new))


@quick
@given(values, values)
def test_any_value_becomes_any_other(old, new):
    check_round_trip(json.loads(json.dumps(old)), new)


@quick
@given(values, st.randoms(use_true_random=False))
def test_a_value_becomes_an_edit_of_itself(old, luck):
    check_round_trip(json.loads(json.dumps(old)), edited(old, luck))


@quick
@given(*[st.lists(st.integers(0, 3), max_size=14)] * 2)
def test_lists_full_of_repeats(old, new):
    check_round_trip(old, new)


@quick
@given(long_texts, long_texts)
def test_long_texts_with_much_in_common(old, new):
    check_round_trip("x" * 30 + old + "x" * 40, "x" * 30 + new + "x" * 40)


ROWS = [{"id": number, "text": f"row {number}"} for number in range(2000)]
TEXT = "".join(f"line {number}\n" for number in range(5000))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param(ROWS, [*ROWS, {"id": -1}], id="append"),
        pytest.param(ROWS, [{"id": -1}, *ROWS[1:-1], {"id": -2}], id="both ends"),
        pytest.param(ROWS, [*ROWS[1:], {"id": -1}], id="sliding window"),
        pytest.param(ROWS, [ROWS[-1], *ROWS[:-1]], id="move to the front"),
        pytest.param(ROWS, [*ROWS[1:], ROWS[0]], id="move to the back"),
        pytest.param(ROWS, [*ROWS[:900], *ROWS[1100:]], id="remove a run"),
        pytest.param([0] * 2000, [0] * 1000 + [1] + [0] * 999, id="one among equals"),
        pytest.param({"a": [{"rows": ROWS, "n": 1}]}, {"a": [{"rows": ROWS, "n": 2}]}, id="nested field"),
        pytest.param({"gone": 1, "rows": ROWS}, {"rows": ROWS, "new": 1}, id="keys"),
        pytest.param(TEXT, TEXT + "more", id="append to a text"),
        pytest.param(TEXT, TEXT.replace("line 2500\n", "a new line\n"), id="middle of a text"),
    ],
)
def test_a_small_edit_to_a_large_value_stays_small(old, new):
    check_round_trip(old, new)
    assert len(pack(list(difference(freeze(old), freeze(new))))) < 200


def test_many_edits_of_a_long_text_come_out_as_they_would_one_by_one():
    luck, start = random.Random(0), {"texts": ["", "aé😀" * 70_000]}
    text, ops = start["texts"][1], []
    for number in range(300):
        at = luck.choice((0, 65_536, len(text), luck.randint(0, len(text))))
        count, inserted = (
            luck.choice((0, 1, 70_000, 10**6 * (number == 200))),
            str(number) * luck.choice((0, 1, 30_000)),
        )
        ops += [["splice", ["texts", 1], at, count, inserted], ["append", ["texts", 1], "!"]]
        text = text[:at] + inserted + text[at + count :] + "!"
    assert apply_ops(start, [*ops, ["splice", ["texts"], 0, 1, []]]) == {"texts": [text]}
