from types import SimpleNamespace

import pytest

from repertory.extensions.testing import FakeClock
from support.night import night_harness
from support.servers import serving


@pytest.fixture(params=["harness", "client"])
async def night(request):
    """`host` is the harness itself, or a client of it."""
    harness = night_harness(clock=(clock := FakeClock()))
    if request.param == "harness":
        async with harness:
            yield SimpleNamespace(host=harness, harness=harness, clock=clock, world=harness.deps)
    else:
        async with serving(harness) as served:
            yield SimpleNamespace(host=served.client, harness=harness, clock=clock, world=harness.deps)
