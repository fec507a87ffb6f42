"""Holding the store, and the log of effects outside it, against what the killed process had said."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...actors import Answer, Entry, Harness, NotFound
from ...storage import opened, storage_for, verify
from .shop import EFFECTS, STORE
from .shop_process import ShopProcess


@dataclass(frozen=True)
class Order:
    name: str
    stop: str | None
    """Where the kill found it: in a tool, in its "answer", or finished."""
    detail: str
    """The id of the call that was cut off, or the text that had been shown."""
    answer: Answer | None
    entries: Sequence[Entry]

    @property
    def cut_off_results(self) -> list[str | None]:
        return [each.error for each in self.entries if each.data.get("call") == self.detail]

    @property
    def answered_once(self) -> bool:
        inputs = [each for each in self.entries if each.kind == "user"]
        replies = [each for each in self.entries if each.kind == "assistant" and not each.error]
        answers = [each.id for each in replies if not each.data.get("calls")]
        return self.answer is not None and len(inputs) == 1 and answers == [self.answer.entry_id]


@dataclass(frozen=True)
class Audit:
    orders: Sequence[Order]
    starts: Counter[tuple[str, ...]]
    """By the tool's name and the call's id."""
    promises: Mapping[str, Sequence[str]]
    """For each promise, what breaks it."""


async def audit(folder: Path, killed: ShopProcess) -> Audit:
    async with opened(storage_for(folder / STORE, read_only=True)) as store:
        damage = [str(each) for each in await verify(store)]
    harness: Harness[None] = Harness(folder / STORE, resume=False)
    async with harness:
        orders = [await _read_order(harness, killed, each) for each in killed.submissions]
    effects = folder / EFFECTS
    starts = Counter(tuple(line.split()) for line in (effects.read_text() if effects.exists() else "").splitlines())

    def stopped_in(stop: str) -> list[Order]:
        return [each for each in orders if each.stop == stop]

    lost = sorted(killed.entries - {entry.id for each in orders for entry in each.entries})
    for each in stopped_in("answer"):
        if not any(entry.error == "aborted" and entry.text == each.detail for entry in each.entries):
            lost.append(f"the partial answer of {each.name}")
    promises = {
        "Every order was answered once, though each was sent twice.": [
            each.name for each in orders if not each.answered_once
        ],
        "No call of charge_card started twice.": [
            call for (name, call), count in starts.items() if name == "charge_card" and count > 1
        ],
        "The model was told of every charge that was cut off.": [
            each.name for each in stopped_in("charge_card") if each.cut_off_results != ["interrupted"]
        ],
        "Every stock check that was cut off ran again, and has one result.": [
            each.name
            for each in stopped_in("check_stock")
            if each.cut_off_results != [None] or starts["check_stock", each.detail] != 2
        ],
        "All that was shown before the kill is in the store.": lost,
        "The store passes `repertory verify`.": damage,
    }
    return Audit(orders, starts, promises)


async def _read_order(harness: Harness[None], killed: ShopProcess, conversation_id: str) -> Order:
    name, (stop, detail) = killed.names[conversation_id], killed.stopped.get(conversation_id, (None, ""))
    try:
        answer = await (await harness.submission(killed.submissions[conversation_id])).info()
        chat = await harness.conversation(conversation_id, create=False)
    except NotFound:
        return Order(name, stop, detail, None, ())
    return Order(name, stop, detail, answer, [each async for each in chat.entries()])
