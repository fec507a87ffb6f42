"""A short run of the simulation under each hardship."""

import logging

import pytest

from repertory.extensions.testing import crash_randomly

from .hardships import with_a_damaged_row, with_a_tiny_cache
from .scenario import EXERCISED


@pytest.fixture(autouse=True)
def without_logs_of_planned_faults(caplog):
    caplog.set_level(logging.CRITICAL, "repertory")


def test_no_promise_is_broken_with_a_tiny_cache():
    assert crash_randomly(with_a_tiny_cache, seeds=range(100, 110)).crashes > 20


def test_one_damaged_row_breaks_no_promise_to_the_other_conversations():
    EXERCISED.clear()
    crash_randomly(with_a_damaged_row, seeds=range(30))
    assert {f"damaged: {each}" for each in ("conversation", "task", "ready", "timer", "live")} <= set(EXERCISED)
