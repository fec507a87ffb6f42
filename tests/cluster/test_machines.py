"""Three hosts and a database, each on a machine of its own."""

import pytest

from support.clusters import site
from support.postgres import find_binaries


@pytest.mark.timeout(400)  # It starts seven hosts, most of them one after another.
@pytest.mark.skipif(not find_binaries(), reason="PostgreSQL's server is not installed")
async def test_each_submission_is_answered_once_through_kills_freezes_cuts_and_restarts(tmp_path):
    # The first is the one that is killed. Its lease outlasts the test, so that takeover cannot have waited for it.
    async with site(tmp_path, leases=(600, 2, 2)) as cluster:
        async with cluster.under_load(callers=6):
            progress = [len(cluster.acknowledged) async for _ in cluster.through_faults()]
        assert progress[0] < progress[2] < progress[5] < len(cluster.acknowledged)
        assert (await cluster.audit())["ok"] > 0
    assert not [log.name for log in tmp_path.glob("10.*.log") if "Exception in ASGI" in log.read_text()]
