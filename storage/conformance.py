"""What every back end must do, as checks that need no test framework.

Each check takes `connect`, which makes a new, unopened Storage for one and the same store, empty at first:

    @pytest.mark.parametrize("check", conformance.CHECKS)
    async def test_my_storage(check, tmp_path):
        await check(lambda: MyStorage(tmp_path))

A check of an optional capability passes on a back end without it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Final, TypeAlias

from .errors import StorageError, StorageLocked
from .keys import end_of
from .protocol import Reader, Reclaims, SelfChecks, Snapshots, Storage, opened, pages
from .records import Entry, encode
from .search import search_entries
from .values import Json, pack

__all__ = ["CHECKS", "Check"]

Connect: TypeAlias = Callable[[], Storage]
Check: TypeAlias = Callable[[Connect], Awaitable[None]]

CHECKS: Final[list[Check]] = []

_ONE, _TWO = pack(1), pack(2)


def _check(check: Check) -> Check:
    CHECKS.append(check)
    return check


def _expect(found: object, wanted: object, what: str) -> None:
    if found != wanted:
        raise AssertionError(f"{what}: wanted {wanted!r:.300}, found {found!r:.300}")


async def _expect_error(work: Awaitable[object], error: type[Exception], what: str) -> None:
    try:
        await work
    except error:
        return
    raise AssertionError(f"{what} must raise {error.__name__}")


async def _everything(store: Reader) -> list[tuple[str, bytes]]:
    return [(key, body) async for page in pages(store, "") for key, body in page]


async def _keys(store: Reader, start: str, stop: str, limit: int = 1000, *, reverse: bool = False) -> list[str]:
    return [key for key, _ in await store.scan(start, stop, limit, reverse=reverse)]


@_check
async def a_new_store_is_empty(connect: Connect) -> None:
    async with opened(connect()) as store:
        await store.commit({})
        _expect(await _everything(store), [], "the rows of a new store")
        _expect(list(await store.get(["a"])), [None], "a missing key")
        _expect(list(await store.get([])), [], "no keys")


@_check
async def get_answers_in_the_order_asked(connect: Connect) -> None:
    async with opened(connect()) as store:
        await store.commit({"a": _ONE, "b": _TWO})
        _expect(list(await store.get(["b", "x", "a", "b"])), [_TWO, None, _ONE, _TWO], "bodies")


@_check
async def a_batch_adds_replaces_and_deletes(connect: Connect) -> None:
    async with opened(connect()) as store:
        await store.commit({"a": _ONE, "b": _ONE, "c": _ONE})
        await store.commit({"a": _TWO, "b": None, "d": _TWO, "never": None})
        _expect(await _everything(store), [("a", _TWO), ("c", _ONE), ("d", _TWO)], "rows")
        await store.commit({"c": None})
        await store.commit({"b": _TWO})
        _expect(list(await store.get(["b", "c"])), [_TWO, None], "a row put back, and a deleted one")


@_check
async def keys_are_text_in_byte_order(connect: Connect) -> None:
    characters = [chr(code) for code in range(0x20, 0x7F)]
    keys = [*characters, *(f"k{each}" for each in characters), "01", "1.0", "10", "NULL", "../a", "{a,b}", "k" * 1000]
    async with opened(connect()) as store:
        await store.commit({key: pack(key) for key in keys})
        _expect(await _everything(store), [(key, pack(key)) for key in sorted(keys)], "rows")
        _expect(list(await store.get(keys)), [pack(key) for key in keys], "bodies")
        await store.commit(dict.fromkeys(keys[1:]))
        _expect(await _everything(store), [(" ", pack(" "))], "what deleting leaves")


@_check
async def scans_keep_to_their_bounds_and_limit(connect: Connect) -> None:
    async with opened(connect()) as store:
        await store.commit(dict.fromkeys(["a", "b", "b/1", "b/2", "b/~", "b0", "c"], _ONE))
        _expect(await _keys(store, "b", "b0"), ["b", "b/1", "b/2", "b/~"], "a range")
        _expect(await _keys(store, "b", "b0", reverse=True), ["b/~", "b/2", "b/1", "b"], "a range in reverse")
        _expect(await _keys(store, "b/", end_of("b/"), 2), ["b/1", "b/2"], "the first two of a prefix")
        _expect(await _keys(store, "b/", end_of("b/"), 2, reverse=True), ["b/~", "b/2"], "the last two of a prefix")
        _expect(await _keys(store, "b", "b"), [], "an empty range")
        _expect(await _keys(store, "c", "a"), [], "a range that ends before it starts")
        _expect(await _keys(store, "a", "z", 0), [], "a limit of zero")


@_check
async def bodies_come_back_exactly(connect: Connect) -> None:
    values: list[Json] = [
        *(None, True, False, 0, -(2**63), 2**64 - 1, 1.0, -0.0, 0.1, 5e-324, 1.7976931348623157e308),
        *("", "a\0b", "\r\n\u2028\x85\ufeff", "'\"\\u0000", "é😀\U0010ffff", "large " * 200_000),
        *([], {}, {"z": 1, "a": [{"\0": None}]}, {"key": "k", "value": 1, "checksum": 0, "commit": 1}),
    ]
    rows = {f"value/{number:02}": pack(value) for number, value in enumerate(values)}
    async with opened(connect()) as store:
        await store.commit(rows)
        _expect(list(await store.get(list(rows))), list(rows.values()), "bodies")
    async with opened(connect()) as store:
        _expect(await _everything(store), list(rows.items()), "rows after reopening")


@_check
async def large_batches_are_stored_whole(connect: Connect) -> None:
    rows = {f"row/{number:05}": pack(number) for number in range(3001)}
    async with opened(connect()) as store:
        await store.commit(rows)
        _expect(list(await store.get(list(rows))), list(rows.values()), "bodies")
        await store.commit(dict.fromkeys(list(rows)[::2]))
        _expect(await _everything(store), list(rows.items())[1::2], "what deleting leaves")


@_check
async def a_store_has_one_writer(connect: Connect) -> None:
    async with opened(connect()) as first:
        for _ in range(2):  # A refusal must not free the lock.
            await _expect_error(connect().open(), StorageLocked, "a second writer")
        await first.commit({"a": _ONE})
    async with opened(connect()) as second:
        _expect(await _everything(second), [("a", _ONE)], "rows for the next writer")


@_check
async def a_closed_store_refuses_work_and_opens_again(connect: Connect) -> None:
    store = connect()
    await store.close()
    async with opened(store):
        await store.commit({"a": _ONE, "b": _ONE})
        await store.commit({"a": _TWO, "b": None})
    await store.close()
    await _expect_error(store.commit({"c": _ONE}), StorageError, "a commit to a closed store")
    await _expect_error(store.get(["a"]), StorageError, "a read of a closed store")
    async with opened(store):
        _expect(await _everything(store), [("a", _TWO)], "rows after reopening")


@_check
async def reads_see_whole_commits(connect: Connect) -> None:
    keys = ["document/a", "entry/a", "task/a"]
    async with opened(connect()) as store:

        async def write() -> None:
            for number in range(30):
                await store.commit(dict.fromkeys(keys, pack(number)))
                _expect(list(await store.get(keys[:1])), [pack(number)], "a row just committed")
                await asyncio.sleep(0)

        writing = asyncio.create_task(write())
        try:
            while not writing.done():
                got, scanned = await asyncio.gather(store.get(keys), store.scan("a", "z", 10))
                _expect(len(set(got)), 1, "the number of commits that one get sees")
                _expect([body for _, body in scanned], [body for _, body in scanned[:1]] * 3, "one scan")
        finally:
            await writing


@_check
async def a_cancelled_commit_is_stored_whole_or_not_at_all(connect: Connect) -> None:
    rows = dict.fromkeys(["entry/a", "task/a"], _ONE)
    async with opened(connect()) as store:
        committing = asyncio.create_task(store.commit(rows))
        await asyncio.sleep(0)
        committing.cancel()
        await asyncio.wait([committing])
    async with opened(connect()) as store:
        _expect(await _everything(store) in ([], list(rows.items())), True, "all or nothing")


@_check
async def a_snapshot_does_not_change(connect: Connect) -> None:
    async with opened(connect()) as store:
        if isinstance(store, Snapshots):
            await store.commit({"a": _ONE, "b": _ONE})
            async with store.snapshot() as snapshot:
                await store.commit({"a": _TWO, "b": None, "c": _TWO})
                _expect(await _everything(snapshot), [("a", _ONE), ("b", _ONE)], "the snapshot's rows")
                _expect(list(await snapshot.get(["a", "c"])), [_ONE, None], "the snapshot's bodies")
                _expect(await _everything(store), [("a", _TWO), ("c", _TWO)], "the store's rows")


@_check
async def reclaiming_keeps_every_row(connect: Connect) -> None:
    async with opened(connect()) as store:
        await store.commit({"a": _ONE, "b": _ONE})
        await store.commit({"a": _TWO, "b": None})
        reclaiming = [store.reclaim()] if isinstance(store, Reclaims) else []
        await asyncio.gather(*reclaiming, store.commit({"c": _ONE}), store.get(["a"]))
        await store.commit({"d": _ONE})
    async with opened(connect()) as store:
        _expect(await _everything(store), [("a", _TWO), ("c", _ONE), ("d", _ONE)], "rows")
        if isinstance(store, SelfChecks):
            _expect(list(await store.check()), [], "the back end's own check")


@_check
async def search_follows_commits(connect: Connect) -> None:
    def entry(number: int, text: str) -> dict[str, bytes | None]:
        return {f"entry/e0_11_1{number}": encode(Entry(f"e0_11_1{number}", 1, 0.0, "user", text))}

    async with opened(connect()) as store:

        async def find(query: str) -> list[str]:
            return [found.text async for found in search_entries(store, query)]

        await store.commit(entry(2, "Rain in Lisbon") | entry(3, "Sun in Lisbon"))
        _expect(await find("lisbon RAIN"), ["Rain in Lisbon"], "entries with both words")
        await store.commit(entry(4, "Fog in Lisbon") | {"entry/e0_11_12": None})
        _expect(await find('"lisbon*'), ["Sun in Lisbon", "Fog in Lisbon"], "entries after a commit")
