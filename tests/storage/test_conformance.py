import asyncio
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from repertory.storage import MemoryStorage, Reclaims, conformance, opened
from repertory.storage.values import pack

PERSISTENT = ["sqlite", "sqlite-power", "jsonl", "jsonl-power", "postgres"]


@pytest.mark.parametrize("check", conformance.CHECKS)
@pytest.mark.parametrize("variant", ["memory", *PERSISTENT])
async def test_back_end_conforms(new_store, variant, check):
    await check(new_store(variant))


class InclusiveStop(MemoryStorage):
    async def scan(self, start, stop, limit, *, reverse=False):
        return await super().scan(start, stop + " ", limit, reverse=reverse)


class RowByRow(MemoryStorage):
    async def commit(self, batch):
        for key, body in batch.items():
            await super().commit({key: body})
            await asyncio.sleep(0)


class NoLock(MemoryStorage):
    async def open(self):
        await self.close()
        await super().open()


@pytest.mark.parametrize(
    ("faulty", "check"),
    [
        (InclusiveStop, conformance.scans_keep_to_their_bounds_and_limit),
        (RowByRow, conformance.reads_see_whole_commits),
        (RowByRow, conformance.a_cancelled_commit_is_stored_whole_or_not_at_all),
        (NoLock, conformance.a_store_has_one_writer),
    ],
)
async def test_suite_catches_a_faulty_back_end(faulty, check):
    store = faulty()
    with pytest.raises(AssertionError):
        await check(lambda: store)


def test_storage_and_its_suite_import_no_optional_package():
    program = "import sys, repertory.storage.conformance; print({'pytest', 'psycopg'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


KEYS = st.builds(str.__add__, st.sampled_from(["entry/", "document/", "task/"]), st.text("aB ~", max_size=2))
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.text(max_size=5)
VALUES = SCALARS | st.floats(allow_nan=False, allow_infinity=False) | st.dictionaries(st.text(max_size=2), SCALARS)
STEPS = st.one_of(
    st.tuples(st.just("commit"), st.dictionaries(KEYS, st.none() | VALUES.map(pack), min_size=1, max_size=8)),
    st.tuples(st.just("get"), st.lists(KEYS, max_size=5)),
    st.tuples(st.just("scan"), KEYS, KEYS, st.integers(0, 6), st.booleans()),
    st.tuples(st.sampled_from(["reopen", "reclaim"])),
)


@pytest.mark.parametrize("variant", ["sqlite", "jsonl", "postgres"])
@settings(max_examples=8, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(steps=st.lists(STEPS, min_size=15, max_size=30))
def test_back_end_behaves_like_memory(new_store, variant, steps):
    async def run():
        async with opened(new_store(variant)()) as store, opened(MemoryStorage()) as model:
            for step in steps:
                match step:
                    case "commit", batch:
                        await store.commit(batch)
                        await model.commit(batch)
                    case "get", keys:
                        assert await store.get(keys) == await model.get(keys)
                    case "scan", *bounds, reverse:
                        assert await store.scan(*bounds, reverse=reverse) == await model.scan(*bounds, reverse=reverse)
                    case ("reopen",):
                        await store.close()
                        await store.open()
                    case ("reclaim",):
                        assert isinstance(store, Reclaims)
                        await store.reclaim()
                assert await store.scan("", "~", 1000) == await model.scan("", "~", 1000)

    asyncio.run(run())
