import pytest

from support.big_trees import big_harness, branch, until_parked, wake_all

DEEP, WIDE = [1] * 1000, [10_000]


@pytest.mark.parametrize(
    ("shape", "ending"),
    [(DEEP, "complete"), (DEEP, "abort"), (WIDE, "abort")],
    ids=lambda each: str(each)[:8],
)
async def test_a_huge_tree_ends_after_a_cold_reopening(tmp_path, shape, ending):
    async with big_harness(tmp_path / "a.db") as harness:
        chat = await harness.root()
        root = await until_parked(harness, shape[-1], chat.start(branch, shape))
    async with harness:
        assert (await harness.inspect())[-1].depth == len(shape)
        await (wake_all(harness) if ending == "complete" else chat.abort())
        ended = await root.wait()
        assert await harness.inspect() == []
    if ending == "complete":
        assert ended.result == 1 + sum(shape)
    else:
        assert (ended.outcome, len(harness.deps)) == ("aborted", 1 + sum(shape))
        assert harness.deps == sorted(harness.deps)


async def test_a_long_chain_of_subagents_answers_after_a_cold_reopening(tmp_path):
    async with big_harness(tmp_path / "a.db") as harness:
        submission = await until_parked(harness, 1, (await harness.root()).submit("50"))
    async with harness:
        await wake_all(harness)
        assert (await submission.wait()).text == "bottom"
