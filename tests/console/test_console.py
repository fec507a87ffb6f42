import asyncio
import base64
import html
import socket

import pytest
import uvicorn
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from repertory.actors import Document, File, Image
from repertory.hosts.client import Client
from repertory.hosts.server import Caller, Server
from support import clusters
from support.browsing import button, go, message_box, say
from support.porter import effects, is_asking, porter, until, write_app
from support.servers import TOKEN, ServerProcess, serving

pytestmark = pytest.mark.asyncio(loop_scope="session")

HOSTILE = [
    "<script>window.ran = 1</script>",
    '<img src="x" onerror="window.ran = 1">',
    "[a](javascript:window.ran=1)",
    "[b](JaVaScRiPt:window.ran=1)",
    "[c](&#106;avascript:window.ran=1)",
    "[d](data:text/html,x)",
    "[e](//localhost/x)",
    "<javascript:window.ran=1>",
    '<a href="javascript:window.ran=1">f</a>',
]


async def test_two_pages_end_on_the_same_transcript_though_the_server_is_killed(visit, tmp_path):
    write_app(tmp_path)
    async with ServerProcess(tmp_path) as server, Client(server.url, token=TOKEN) as client:
        chat = await client.conversation("trip")
        first, second = await visit(server.url, "trip"), await visit(server.url, "trip")
        await say(first, "hold")
        await expect(second.locator(".call")).to_contain_text("knocking")
        await expect(second.locator("#tasks li").last).to_contain_text("running")
        await say(second, "pay")
        await expect(first.locator("#inbox")).to_contain_text("steeringpay")

        await server.kill()
        await expect(first.locator("#offline")).to_be_visible()
        await say(first, "Typed in the dark.", "Alt+Enter")
        await server.start()
        await expect(second.locator("#inbox")).to_contain_text("queuedTyped in the dark.")
        await expect(first.locator("#tasks")).to_contain_text("resumed after 1 crash")
        (tmp_path / "open").touch()

        await expect(button(first, "Allow")).to_be_visible()
        await second.get_by_label("Arguments").fill('{"amount": 3}')
        await button(second, "Allow").click()
        for page in (first, second):
            await expect(page.locator("#entries")).to_contain_text("Heard: Typed in the dark.")
            await expect(page.locator(".approval:not(.settled), #inbox li, #tasks li, #offline:visible")).to_have_count(
                0
            )
        latecomer = await visit(server.url, "trip")
        await expect(latecomer.locator("#entries")).to_contain_text("Heard: Typed in the dark.")

        async def show_the_same():  # Each page has an answer's Markdown rendered after it first shows its text.
            return len({await page.locator("#entries").text_content() for page in (first, second, latecomer)}) == 1

        await clusters.until(show_the_same)
        said = [entry.text async for entry in chat.entries() if entry.kind == "user"]
        assert said == await first.locator(".user p").all_text_contents() == ["hold", "pay", "Typed in the dark."]
        assert effects(tmp_path) == ["hold", "hold", "pay 3"]


async def test_text_stays_text_even_without_the_content_policy(visit, served):
    name, text = HOSTILE[1], "# Said\n\n" + "\n\n".join(HOSTILE)
    chat = await served.harness.conversation(name)
    await chat.ask(text)
    await chat.write(HOSTILE[1], kind="constructor", data={"images": 5, "calls": HOSTILE[0]})
    await chat.submit("pay")
    await until(chat, is_asking)
    await chat.submit(HOSTILE[1])
    page = await visit(served.url, name, bypass_csp=True)
    await expect(page.locator("#inbox")).to_contain_text(HOSTILE[1])
    await page.get_by_label("Reason").fill(HOSTILE[1])
    await button(page, "Deny").click()
    await expect(page.locator(".call .output")).to_contain_text(HOSTILE[1])
    await expect(page.locator(".markdown").first.locator("p")).to_have_text(list(map(html.unescape, HOSTILE)))
    assert await page.locator(".user p").first.text_content() == text
    assert await page.locator("#entries a, main img, #conversations img, body script").count() == 0
    assert await page.evaluate("window.ran") is None


async def test_images_are_shown_and_files_can_be_saved(visit, served):
    pixel = base64.b64decode("R0lGODlhAQABAAAAACwAAAAAAQABAAACAkQBADs=") + bytes(10_000)
    report = File(bytes(range(256)) * 40, "text/html", name="report.html")
    await (await served.harness.conversation("shown")).ask(["Look.", Image(pixel, "image/gif"), report])
    page = await visit(served.url, "shown")
    await expect(page.locator(".user img")).to_have_js_property("naturalWidth", 1)
    async with page.expect_download() as saving:
        await button(page, "Save report.html").click()
    download = await saving.value
    assert (download.suggested_filename, (await download.path()).read_bytes()) == (report.name, report.data)


async def test_create_withdraw_abort_fork_and_reset(visit, served):
    page = await visit(served.url)
    await expect(page.locator("#title")).to_have_text("Overview")
    await page.keyboard.press("n")
    await page.keyboard.type("a/b ?#é\n")
    await expect(message_box(page)).to_be_focused()
    await page.keyboard.type("one\nstall\n")
    await expect(page.locator("#entries")).to_contain_text("one")
    await expect(page.locator("#streaming")).to_contain_text("And then")
    await say(page, "never mind")
    await button(page, "Withdraw").click()
    await button(page, "Discard").click()
    await expect(page.locator("#inbox li")).to_have_count(0)
    await button(page, "Abort").click()
    await expect(page.locator("#entries .assistant").last).to_contain_text("And thencut off")
    await expect(button(page, "Retry")).to_be_visible()

    await button(page.locator(".user").first, "Fork here").click()
    await page.keyboard.type("a/b ?#é\n")
    await expect(page.locator("dialog")).to_contain_text("has that name already")
    await page.locator("dialog input").fill("other")
    await page.keyboard.press("Enter")
    await expect(page.locator("#title")).to_have_text("other")
    await expect(page.locator("#entries article p")).to_have_text(["one"])
    await button(page, "Reset").click()
    await page.keyboard.press("Enter")
    await expect(page.locator("#entries")).to_contain_text("The context was reset")
    await expect(page.locator("#conversations a")).to_have_count(2)
    await expect(page.locator("#conversations a").first).to_contain_text("other")
    await page.keyboard.press("Alt+ArrowDown")
    await expect(page.locator("#title")).to_have_text("a/b ?#é")


async def test_a_long_transcript_pages_back_and_follows_its_end(visit, served):
    chat = await served.harness.conversation("long")
    await asyncio.gather(*(chat.write(str(number), kind="user") for number in range(130)))
    page = await visit(served.url, "long")
    await expect(page.locator(".user")).to_have_count(100)
    await chat.write("130", kind="user")
    await expect(page.locator(".user")).to_have_count(101)
    await expect(page.locator(".user").last).to_be_in_viewport()
    await button(page, "Show earlier entries").click()
    await expect(page.locator(".user p")).to_have_text([str(number) for number in range(131)])
    await expect(page.get_by_text("30", exact=True)).to_be_in_viewport()
    await say(page, "back to the end")
    await expect(page.get_by_text("Heard: back to the end")).to_be_in_viewport()


async def test_documents_are_shown_as_they_change(visit, served):
    plan, chat = Document("plan/50%", dict), await served.harness.conversation("50% + tax & tip")
    await served.harness.conversation("other")
    page = await visit(served.url, "other", bypass_csp=True)
    await page.goto(f"{served.url}/#/50% + tax & tip")
    await expect(page.locator("#title")).to_have_text(chat.name)
    shown = page.locator("#documents")
    await expect(shown).to_be_hidden()
    await chat.commit(lambda tx: tx.set_document(plan, {HOSTILE[0]: [HOSTILE[1], 2**62 + 1], "paid": False}))
    await expect(shown.locator("ol li")).to_have_text([HOSTILE[1], str(2**62 + 1)])
    await expect(shown).to_contain_text("paid false")
    assert await shown.locator("img, script").count() == 0
    await asyncio.gather(*(chat.commit(lambda tx, n=n: tx.set_document(plan, {"n": n})) for n in range(20)))
    await expect(shown.locator("li")).to_have_text(["n 19"])
    await chat.commit(lambda tx: tx.set_document(plan, {"long": list(range(5000))}))
    await expect(shown.locator("ol li").last).to_have_text("and 4,001 more")
    await chat.commit(lambda tx: tx.set_document(Document("some.books", dict), {"kept": "folded"}))
    await expect(shown.locator("details").last).to_have_text("some.books")
    await shown.get_by_text("some.books").click()
    await expect(shown.locator("li").last).to_have_text("kept folded")
    await go(page, "other")
    await expect(shown).to_be_hidden()


async def test_signing_in_and_a_read_only_token(visit, tmp_path):
    async with serving(porter(tmp_path, "memory:"), tokens={"look": Caller("guest", read_only=True)}) as served:
        await (await served.harness.conversation("trip")).submit("pay")
        page = await visit(served.url, token="wrong")
        await expect(page.locator("#sign-in-error")).to_contain_text("token")
        assert "wrong" not in page.url
        await page.get_by_label("Token").fill(" look ")
        await page.keyboard.press("Enter")
        await go(page, "trip")
        await expect(page.locator(".approval")).to_contain_text("pay needs approval")
        await expect(page.get_by_role("button")).to_have_text(["Skip to the page", "Theme: auto", "Sign out", "Copy"])
        await button(page, "Sign out").click()
        await expect(page.get_by_label("Token")).to_be_visible()


async def test_a_tenant_sees_its_own_and_only_the_controls_that_it_may_use(visit, tmp_path):
    tokens = {"adas": Caller("ada", metadata={"tenant": "acme"})}
    async with serving(porter(tmp_path, "memory:"), tokens=tokens) as served:
        for name, tenant in (("trip", "acme"), ("merger", "beta")):
            await (await served.harness.conversation(name, metadata={"tenant": tenant})).submit("pay")
        page = await visit(served.url, "trip", token="adas")
        await expect(page.locator(".approval")).to_contain_text("pay needs approval")
        await expect(page.locator("#tasks li").last).to_be_visible()
        await expect(page.locator("#composer")).to_be_visible()
        for hidden in (button(page, "Allow"), page.locator("#tasks").get_by_role("button"), page.get_by_text("merger")):
            await expect(hidden).to_have_count(0)


async def test_under_a_mount_prefix_on_a_phone(visit, tmp_path):
    console = Server(porter(tmp_path, "memory:"), token=TOKEN)
    app = Starlette(routes=[Mount("/tools/agents", console)])
    outer = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with console.lifespan():
            await console.harness.conversation("trip")
            running = asyncio.create_task(outer.serve([listener]))
            try:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}/tools/agents"
                page = await visit(url, viewport={"width": 360, "height": 700})
                await button(page, "Menu").click()
                await go(page, "trip")
                await say(page, "pay")
                await expect(button(page, "Allow")).to_be_in_viewport(ratio=1)
                await button(page, "Details").click()
                await expect(page.locator("#tasks li").last).to_be_in_viewport()
                await page.keyboard.press("Escape")
                await button(page, "Allow").click()
                await expect(page.get_by_text("The tool said: Paid 5.")).to_be_in_viewport()
                assert await page.evaluate("document.documentElement.scrollWidth") == 360
                await page.close()
            finally:
                outer.should_exit = True
                await running
