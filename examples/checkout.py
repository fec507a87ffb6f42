"""A checkout that splits a bill over four cards. If one is declined, the others are refunded, even after a restart.

python examples/checkout.py
"""

import asyncio
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from repertory.actors import Document, Done, Extension, Fail, Harness, Sleep, Task, Wait


@dataclass
class Share:
    card: str
    cents: int


@dataclass
class Bank:
    """Stands in for a payment API. Like a real one, it does each idempotency key's work once."""

    charged: dict[str, Share] = field(default_factory=dict)
    refunded: set[str] = field(default_factory=set)

    async def charge(self, key: str, share: Share) -> None:
        self.charged.setdefault(key, share)

    async def refund(self, key: str) -> None:
        if key in self.charged:
            self.refunded.add(key)

    def kept(self) -> int:
        return sum(share.cents for key, share in self.charged.items() if key not in self.refunded)


payment = Task("payment", input=Share, result=str)


@payment.phase
async def charge(ctx):
    await ctx.deps.charge(ctx.idempotency_key, ctx.input)
    return Sleep(3 * 86_400, signal="settled", details=ctx.input.card, then=settle)


@payment.phase
async def settle(ctx):
    if ctx.wake.value == "accepted":
        return Done(ctx.idempotency_key)
    await ctx.deps.refund(ctx.idempotency_key)
    return Fail(f"{ctx.input.card} was {ctx.wake.value or 'not confirmed in time'}")


@payment.on_abort
async def take_back(ctx):
    await ctx.deps.refund(ctx.idempotency_key)


checkout = Task("checkout", input=list[Share], result=str)
PAYMENTS = Document("payments", list[str], scope="task")


@checkout.phase
async def pay(ctx):
    # One commit starts them and notes their ids, so the abort handler can never miss one.
    await ctx.commit(lambda tx: tx.set_document(PAYMENTS, [tx.start(payment, each) for each in ctx.input]), key="start")
    return Wait(await ctx.document(PAYMENTS), "fail_fast", then=conclude)


@checkout.phase
async def conclude(ctx):
    if declined := [each.error or each.outcome for each in ctx.wake.value if each.outcome != "completed"]:
        await refund_completed(ctx)
        return Fail(next((each for each in declined if each != "aborted"), "a payment was aborted"))
    return Done("paid")


@checkout.on_abort
async def refund_completed(ctx):
    """An open payment refunds itself when it is aborted. A completed one is the parent's to undo."""
    for payment_id in await ctx.document(PAYMENTS):
        if (ended := await ctx.task(payment_id).info()).outcome == "completed":
            await ctx.deps.refund(ended.result)


shop = Extension("shop", tasks=[payment, checkout])
BILL = [Share("card-a", 1000), Share("card-b", 2000), Share("card-c", 3000), Share("card-d", 4000)]


async def open_payments(harness: Harness, count: int) -> dict[str, str]:
    """The task that waits for each card. A real app keeps the task's id with the charge, for the bank's webhook."""
    while len(found := {each.sleep["details"]: each.id async for each in harness.sleeping("settled")}) < count:
        await asyncio.sleep(0.01)
    return found


async def buy(store: Path, webhooks: dict[str, str]) -> None:
    bank = Bank()
    async with Harness(store, extensions=[shop], deps=bank) as harness:
        order_id = (await (await harness.root()).start(checkout, BILL)).id
        payments = await open_payments(harness, len(BILL))
    print(f"Charged {bank.kept()} cents. Restarting.")

    async with Harness(store, extensions=[shop], deps=bank) as harness:
        for card, verdict in webhooks.items():
            await harness.signal(payments[card], "settled", verdict)
            await (await harness.task(payments[card])).wait()
        order = await (await harness.task(order_id)).wait()
    print(f"{order.outcome}: {order.result or order.error}. {len(bank.refunded)} refunds, {bank.kept()} cents kept.")


async def main(folder: Path) -> None:
    await buy(folder / "shop.db", {share.card: "accepted" for share in BILL})
    await buy(folder / "shop.db", {"card-a": "accepted", "card-c": "declined"})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(Path(temporary)))
