"""Usage by time, model and metadata."""

import pytest

from repertory.actors import InvalidInput
from support.night import ACME, BETA, night_harness, ran


async def costs(host, by=(), **filters):
    return {tuple(each.group.values()): round(each.usage.cost, 6) for each in await host.usage(by, **filters)}


async def test_it_includes_failures_and_summaries_and_outlasts_deletion(night):
    host, clock = night.host, night.clock
    first = await ran(host, "a", "hello " * 30_000, **ACME)
    await ran(host, "b", "fail", **BETA)
    clock.advance(86_400)
    await first.configure(model="test/large")
    await first.ask("again")
    await (await first.compact()).wait()
    await ran(night.harness, "c", "hello")
    spent = sum([each.usage.cost async for each in host.conversations()])
    await first.delete()
    await night.harness.prune(conversations=0, tasks=0)

    assert await costs(host) == {(): round(spent, 6)} == {(): 0.041}
    assert await costs(host, "day") == {("2027-01-15",): 0.011, ("2027-01-16",): 0.03}
    assert await costs(host, "hour", until=clock.now() - 3600) == {("2027-01-15T08:00Z",): 0.011}
    assert await costs(host, "model") == {("test/large",): 0.02, ("test/model",): 0.021}
    assert await costs(host, "metadata.tenant") == {(None,): 0.01, ("acme",): 0.03, ("beta",): 0.001}
    assert await costs(host, ["day", "model"], metadata=ACME, since=clock.now()) == {("2027-01-16", "test/large"): 0.02}
    assert [(each.runs, each.failed) for each in await host.usage("day")] == [(2, 1), (2, 0)]
    for by in ("tenant", ["hour", "metadata.tenant"]):
        with pytest.raises(InvalidInput, match='"day"'):
            await host.usage(by)


@pytest.mark.parametrize(("usage_by", "alone"), [(None, None), (["tenant"], "beta")])
async def test_an_erasure_takes_the_metadata_that_nobody_else_has_and_leaves_the_amounts(usage_by, alone, tmp_path):
    async with night_harness(tmp_path / "db", usage_by=usage_by) as harness:
        await ran(harness, "stays", "hello", **ACME)
        for name, tenant in (("a", ACME), ("b", BETA)):
            chat = await ran(harness, name, "fail", email=f"{name}@example.com", **tenant)
            await chat.ask("hello", metadata={"sender": "ada@example.com"})
        for name in "ab":
            await (await harness.conversation(name)).delete(erase=True)
        assert await costs(harness, "metadata.tenant") == {("acme",): 0.021, (alone,): 0.011}
        assert [(each.runs, each.failed) for each in await harness.usage()] == [(5, 2)]
        if usage_by is None:
            assert await costs(harness, "metadata.email") == {(None,): 0.032}
        else:
            with pytest.raises(InvalidInput, match="usage_by"):
                await harness.usage("metadata.email")
    assert not any(b"example.com" in each.read_bytes() for each in tmp_path.iterdir())
