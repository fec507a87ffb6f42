"""A request for every route that the server describes, so that no new route escapes the tests of its guards."""

from repertory.actors import Actor, Extension, Schedule, handler, task, tool
from repertory.extensions import Approvals
from support.agents import make_harness

OF_NO_CONVERSATION = {"health", "read_caller", "list_conversations", "find_or_create_conversation", "list_approvals"}
OF_NO_CONVERSATION |= {"list_activity", "search_store", "count_approvals", "render_markdown"}
OF_NO_CONVERSATION |= {"list_runs", "list_tasks", "read_usage"}
ON_MANY = {"retry_runs", "abort_runs", "retry_tasks", "abort_tasks", "resend_dead_letters", "drop_dead_letters"}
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


@task
async def tidy_up(ctx) -> None:
    """Does nothing."""


class Bell(Actor):
    @handler
    async def ring(self, times: int = 1) -> int:
        return times


def guarded_harness():
    nightly = Extension(
        "nightly", actors=[Bell], tasks=[tidy_up], schedules=[Schedule("nightly", "0 3 1 1 *", tidy_up)]
    )
    return make_harness(tools=[pay], extensions=[Approvals([pay]), nightly])


async def every_request(served, prompt="pay", **metadata):
    """A valid request for each operation, on a conversation with a call that waits for approval."""
    chat = await served.client.conversation("theirs", metadata=metadata)
    submission = await chat.submit(prompt, request_id="1")
    async with chat.watch() as watch:
        async for frame in watch:
            if any(call["sleep"] for call in frame.view["tools"]):
                break
    requests, run_id = [], (await chat.info()).run_id
    response_id = next(each["id"] for each in frame.view["entries"] if each["kind"] == "assistant")
    for route, methods in (await served.http.get("/openapi.json")).json()["paths"].items():
        if route.startswith("/v1/actors/Bell"):  # These only describe the routes for any actor.
            continue
        member = submission.id if route.startswith("/v1/submissions") else frame.view["tools"][0]["id"]
        if route.startswith("/v1/ui"):
            if metadata:  # To another tenant, a chat's id means a chat of its own. See tests/front_ends.
                continue
            member = "theirs"
        name = "nightly" if route.startswith("/v1/schedules") else "theirs"
        entry, member = (
            (response_id, run_id) if route.startswith("/v1/runs") else (frame.view["entries"][0]["id"], member)
        )
        url = route.format(name=name, id=member, document="plan", entry=entry, actor="Bell", key="door", handler="ring")
        for method, operation in methods.items():
            body = BODIES.get(operation["operationId"], {})
            if operation["operationId"] in ON_MANY:
                body = {"ids": [member], "dry_run": True}
            known = {each["name"] for each in operation.get("parameters", ())}
            query = {name: value for name, value in {"query": "x", "request_id": "1"}.items() if name in known}
            requests.append((operation["operationId"], {"method": method, "url": url, "params": query, "json": body}))
    assert len(requests) > 35
    return requests


async def statuses(served, requests, headers):
    found = {}
    for name, request in requests:
        async with served.http.stream(**request, headers=headers) as response:
            found[name] = response.status_code
    return found
