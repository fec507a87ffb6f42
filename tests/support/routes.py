"""A request for every route that the server describes, so that no new route escapes the tests of its guards."""

from repertory.actors import tool
from repertory.extensions import Approvals
from support.agents import make_harness

OF_NO_CONVERSATION = {"health", "read_caller", "list_conversations", "find_or_create_conversation", "list_approvals"}
OF_NO_CONVERSATION |= {"list_activity", "search_store", "count_approvals", "render_markdown"}
BODIES = {
    "submit": {"content": "x"},
    "render_markdown": {"texts": ["x"]},
    "signal": {"name": "x"},
    "answer_approval": {"allow": True},
    "import_messages": {"messages": []},
    "rewind": {"before": "e0_11_12"},
    "send_vercel_message": {
        "id": "theirs",
        "messages": [{"id": "2", "role": "user", "parts": [{"type": "text", "text": "x"}]}],
    },
    "run_ag_ui_agent": {"threadId": "theirs", "runId": "1", "messages": [{"id": "2", "role": "user", "content": "x"}]},
}


@tool
def pay() -> str:
    """Pays."""
    return "paid"


def guarded_harness():
    return make_harness(tools=[pay], extensions=[Approvals([pay])])


async def every_request(served, prompt="pay", **metadata):
    """A valid request for each operation, on a conversation with a call that waits for approval."""
    chat = await served.client.conversation("theirs", metadata=metadata)
    submission = await chat.submit(prompt, request_id="1")
    async with chat.watch() as watch:
        async for frame in watch:
            if any(call["sleep"] for call in frame.view["tools"]):
                break
    requests = []
    for route, methods in (await served.http.get("/openapi.json")).json()["paths"].items():
        member = submission.id if route.startswith("/v1/submissions") else frame.view["tools"][0]["id"]
        if route.startswith("/v1/ui"):
            if metadata:  # To another tenant, a chat's id means a chat of its own. See tests/front_ends.
                continue
            member = "theirs"
        url = (
            route.format(name="theirs", id=member, document="plan", entry=frame.view["entries"][0]["id"])
            + "?query=x&request_id=1"
        )
        for method, operation in methods.items():
            body = BODIES.get(operation["operationId"], {})
            requests.append((operation["operationId"], {"method": method, "url": url, "json": body}))
    assert len(requests) > 35
    return requests


async def statuses(served, requests, headers):
    found = {}
    for name, request in requests:
        async with served.http.stream(**request, headers=headers) as response:
            found[name] = response.status_code
    return found
