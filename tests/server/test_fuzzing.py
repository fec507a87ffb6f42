"""Requests that schemathesis makes up from the OpenAPI document. FUZZ_EXAMPLES sets how many for each operation."""

import asyncio
import os

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from repertory.actors import Extension, tool
from repertory.extensions import Approvals
from support.agents import make_harness
from support.routes import Bell
from support.servers import bearer, serving

schemathesis = pytest.importorskip("schemathesis")


@tool
def pay(amount: int = 1) -> str:
    """Pays."""
    return "paid"


def fuzz(operation, mode, known, statuses):
    @settings(
        max_examples=int(os.environ.get("FUZZ_EXAMPLES", "3")),
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=mode), st.integers(0, 3))
    def check(case, made_up):
        if made_up < 3:  # Made-up names and ids alone would only ever get 404.
            case.path_parameters.update({name: known[name] for name in case.path_parameters if name in known})
        if "wait" in case.query and operation.method == "get":
            case.query["wait"] = 0.001
        case.headers.pop("Authorization", None)
        # Only the status is read, since a stream does not end.
        request = case.as_transport_kwargs(base_url=operation.schema.get_base_url(), headers=bearer())
        with known["session"].request(**request, stream=True, timeout=60) as response:
            assert response.status_code < 500, (request, response.text)
            statuses.add(response.status_code)

    check()


@pytest.mark.timeout(1800)
async def test_made_up_requests_get_no_5xx():
    import requests

    extensions = [Approvals([pay]), Extension("bells", actors=[Bell])]
    async with serving(make_harness(tools=[pay], extensions=extensions)) as served:
        schema = schemathesis.openapi.from_dict((await served.http.get("/openapi.json")).json())
        schema.config.update(base_url=served.url)
        statuses = set()
        with requests.Session() as session:
            session.trust_env = False
            for operation in (each.ok() for each in schema.get_all_operations()):
                chat = await served.harness.conversation()
                async with chat.watch() as watch:
                    member = (await chat.submit("pay")).id
                    async for frame in watch:
                        if any(call["sleep"] for call in frame.view["tools"]):
                            break
                member = member if operation.path.startswith("/v1/submissions") else frame.view["tools"][0]["id"]
                known = {"name": chat.id, "id": member, "actor": "Bell", "handler": "ring", "session": session}
                modes = list(schemathesis.GenerationMode) if operation.body else [schemathesis.GenerationMode.POSITIVE]
                for mode in modes:
                    await asyncio.to_thread(fuzz, operation, mode, known, statuses)
    assert statuses >= {200, 404, 422}
