import asyncio
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from repertory.actors import Document
from repertory.extensions.testing import crash_everywhere

example = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "examples" / "checkout.py"))
ORDER = Document("order", str)


async def test_a_bill_is_paid_in_full_or_refunded_in_full(tmp_path, capsys):
    await example.main(tmp_path)
    assert capsys.readouterr().out.splitlines() == [
        "Charged 10000 cents. Restarting.",
        "completed: paid. 0 refunds, 10000 cents kept.",
        "Charged 10000 cents. Restarting.",
        "failed: card-c was declined. 4 refunds, 0 cents kept.",
    ]


@pytest.mark.parametrize(
    ("last", "outcome", "kept"),
    [("accepted", "completed", 10_000), ("declined", "failed", 0), ("silent", "failed", 0), ("abort", "aborted", 0)],
)
def test_no_crash_charges_twice_or_loses_a_refund(last, outcome, kept):
    def start_once(tx):
        if not tx.document(ORDER):
            tx.set_document(ORDER, tx.start(example.checkout, example.BILL))
        return tx.document(ORDER)

    async def app(harness):
        order = await harness.task(await (await harness.root()).commit(start_once))
        await asyncio.sleep(1)  # The test kit moves time on only when all work has parked.
        for payment in [each async for each in harness.sleeping("settled")]:
            verdict = last if payment.sleep["details"] == "card-d" else "accepted"
            if verdict == "abort":
                await order.abort()
            elif verdict != "silent":
                await harness.signal(payment.id, "settled", verdict)
            await asyncio.sleep(1)
        return await order.wait()

    async def scenario(trial):
        bank = example.Bank()
        assert (await trial.run(app, extensions=[example.shop], deps=bank)).outcome == outcome
        assert (len(bank.charged), bank.kept()) == (4, kept)

    assert crash_everywhere(scenario).crashes > 20
