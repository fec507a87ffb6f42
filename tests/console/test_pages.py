"""The pages of an operator who is on call."""

import re

import pytest
import pytest_asyncio
from playwright.async_api import expect

from repertory.actors import Agent
from repertory.extensions import Approvals
from repertory.hosts.server import Caller
from support.browsing import button, go
from support.desk import Account, World, desk, digest
from support.porter import is_asking, until
from support.servers import serving

pytestmark = pytest.mark.asyncio(loop_scope="session")

PAGES = ["Overview", "Approvals", "Runs", "Tasks", "Actors", "Dead letters", "Schedules", "Usage"]
HOSTILE = '<img src="x" onerror="window.ran = 1">'


@pytest_asyncio.fixture(loop_scope="session")
async def night():
    """Acme has two runs that failed and one that was answered, and Beta one that failed and one that waits."""
    tokens = {"ada": Caller("ada", metadata={"tenant": "acme"}), "guest": Caller("guest")}
    async with serving(desk(world=(world := World())), tokens=tokens) as served:
        harness, served.world = served.harness, world
        for name, text in {"acme-1": "fail", "acme-2": "fail", "acme-3": "Hello.", "beta-1": "fail"}.items():
            chat = await harness.conversation(name, metadata={"tenant": name[:4]})
            await (await chat.submit(text)).wait()
        await (await chat.start(digest)).wait()
        waiting = await harness.conversation("beta-2", metadata={"tenant": "beta"})
        await waiting.submit("pay 500")
        await until(waiting, is_asking)
        for key in ("beta", HOSTILE):
            await harness.actor(Account, key).tell(Account.deposit, 13)
            await harness.actor(Account, key).ask(Account.deposit, 1)
        yield served


def rows(page):
    return page.locator("tbody tr")


async def confirm(page, name, outcome):
    await button(page.locator("dialog"), name).click()
    await expect(page.locator("dialog")).to_contain_text(outcome)
    await button(page, "Close").click()


async def test_the_overview_leads_to_failures_which_are_retried_as_the_dry_run_showed(visit, night):
    page = await visit(night.url)
    await expect(page.locator(".tile strong")).to_have_text(["3", "1", "2", "0", "0", "1"])
    await expect(page.locator(".chart strong")).to_have_text(["4", "3", "$0.50"])
    failures = page.get_by_role("figure", name="Failures")
    await expect(failures.get_by_role("link")).to_have_count(24)
    await failures.locator("a:has(span)").last.click()
    await expect(rows(page).first).to_contain_text("failedbeta-1model_error The model is out of order.")
    await page.get_by_label("Time").select_option("Last hour")

    for typed, shown in (("acme", "Write metadata as tenant=acme"), ('{"tenant": "none"}', "No run matches.")):
        await page.get_by_label("Metadata").fill(typed)
        await page.keyboard.press("Enter")
        await expect(page.locator("#sheet .empty")).to_contain_text(shown)
    await page.get_by_label("Metadata").fill(" tenant = acme ")
    await page.keyboard.press("Enter")
    await page.reload()
    await expect(rows(page).locator(".name")).to_have_text(["acme-2", "acme-1"])

    await button(page, "Retry all…").click()
    await expect(page.locator("dialog")).to_contain_text("Dry run: 2 runs would be retried.")
    unseen = await night.harness.conversation("acme-4", metadata={"tenant": "acme"})
    await (await unseen.submit("fail")).wait()
    assert len([each async for each in night.harness.runs(status="failed") if each.retryable]) == 4
    night.world.mended = True
    await confirm(page, "Retry 2 runs", "2 runs were retried.")
    left = [each.conversation_name async for each in night.harness.runs(status="failed") if each.retryable]
    assert left == ["acme-4", "beta-1"]

    await page.get_by_role("link", name="Clear").click()
    await button(rows(page).filter(has_text="beta-2"), "Abort").click()
    await confirm(page, "Abort 1 run", "1 run was aborted.")
    await expect(rows(page).filter(has_text="beta-2")).to_contain_text("aborted")
    await page.goto(f"{night.url}/#runs?outcome=faulted")
    await expect(page.locator("#sheet .bad")).to_contain_text("outcome")


async def test_a_timeline_shows_what_ran_why_it_failed_and_what_the_model_saw(visit, night):
    (held,) = await Approvals.pending(night.harness)
    paying = await anext(night.harness.runs(status="live"))
    await Approvals.allow(night.harness, held, arguments={"amount": 50}, by="max")
    chat = await night.harness.conversation("lost", agent=Agent(max_turns=1, instructions="Be brief."))
    await (await chat.submit("order 13")).wait()
    page = await visit(night.url, "lost")
    await page.get_by_role("link", name="Timeline").click()
    await expect(page.locator(".step .kind")).to_have_text(["input", "request", "call"])
    await expect(page.locator(".callout")).to_contain_text("turn_limit")
    request, call = page.locator(".step").nth(1), page.locator(".step").last
    await expect(request).to_contain_text("1.5K$0.25")
    await call.locator("summary").press("Enter")
    await expect(call.locator(".traceback p")).to_have_text("ConnectionError: The orders database is unreachable.")
    await request.locator("summary").press("Enter")
    await page.get_by_text("The request as the model saw it").click()
    await expect(page.locator(".request")).to_contain_text(re.compile("Be brief.*order 13", re.DOTALL))

    await page.goto(f"{night.url}/#runs/{paying.id}")
    await expect(page.locator(".what")).to_contain_text(["callpayeditedamount: 50", "approvalpayallowed by max"])


async def test_tasks_dead_letters_schedules_and_usage(visit, night):
    page = await visit(night.url, bypass_csp=True)
    await go(page, "Tasks")
    await page.get_by_label("Kind").fill("digest")
    await page.keyboard.press("Enter")
    await expect(rows(page)).to_have_count(1)
    await rows(page).locator("summary").click()
    await expect(page.locator(".traceback p")).to_contain_text("The mail server is unreachable.")
    night.world.mended = True
    await button(page, "Retry").click()
    await confirm(page, "Retry 1 task", "1 task was retried.")
    await expect(rows(page).first).to_contain_text("done")

    await go(page, "Actors")
    await rows(page).filter(has_text=HOSTILE).get_by_role("link").click()
    await expect(rows(page).locator(".place")).to_have_text([HOSTILE])
    await button(page, "Drop").click()
    await confirm(page, "Drop 1 message", "1 message was dropped.")
    await page.get_by_role("link", name="Clear").click()
    await button(page, "Resend all…").click()
    await confirm(page, "Resend 1 message", "1 message was resent.")
    await expect(page.locator("#sheet")).to_contain_text("No dead letter matches.")
    balances = [await night.harness.actor(Account, key).ask(Account.deposit, 0) for key in ("beta", HOSTILE)]
    assert (balances, await page.evaluate("window.ran")) == ([14, 1], None)

    await go(page, "Schedules")
    await button(page, "Run now").dblclick()
    await button(page, "Pause").click()
    await expect(rows(page)).to_contain_text("pausedmorning0 9 * * 1-5 Europe/Berlin")
    await expect(button(page, "Resume")).to_be_enabled()
    assert len([each async for each in night.harness.tasks(kind="digest") if each.conversation_id is None]) == 1

    await go(page, "Usage")
    await expect(rows(page)).to_contain_text(["test/desk22,4000600$0.50"])
    await page.get_by_label("Group by").select_option("Metadata")
    await page.get_by_label("Key").fill("tenant")
    await page.keyboard.press("Enter")
    await expect(rows(page)).to_contain_text(["acme3211,2000300$0.25", "beta1111,2000300$0.25"])


async def test_a_tenant_sees_only_its_own_on_every_page(visit, night):
    await (await (await night.harness.conversation("acme-3")).submit("order 13")).wait()
    theirs = await anext(night.harness.runs(conversation="beta-1"))
    page = await visit(night.url, token="ada")
    await expect(page.locator("#sidebar nav a")).to_have_text(["Overview", "Approvals", "Runs", "Tasks", "Usage"])
    await expect(page.locator(".chart strong")).to_have_text(["4", "2", "$0.75"])
    await page.get_by_role("searchbox").fill("fail")
    await expect(page.locator("#conversations bdi")).to_have_text(["acme-2", "acme-1"])
    shown = {
        "approvals": "No call waits",
        "tasks": "No task matches.",
        "usage?by=metadata&key=tenant": "acme",
        f"runs/{theirs.id}": "does not allow ada",
        **dict.fromkeys(("actors", "dead-letters", "schedules"), "does not allow ada"),
        "runs": "acme-1",
    }
    for place, text in shown.items():
        await page.goto(f"{night.url}/#{place}")
        await expect(page.locator("#sheet")).to_contain_text(text)
        assert "beta" not in await page.content()
    await rows(page).first.get_by_role("link").click()
    for step in (1, 2):
        await page.locator(".step > summary").nth(step).click()
    await expect(page.locator(".inside")).to_have_count(2)
    await expect(page.locator(".traceback, .request")).to_have_count(0)

    await page.goto(f"{night.url}/#token=guest")
    await expect(page.locator("#sheet .empty")).to_have_text(["No run has failed.", "Nothing is running."])


async def test_every_page_fits_a_phone_and_is_reached_by_keyboard(visit, night):
    page = await visit(night.url, viewport={"width": 360, "height": 700})
    overflowing = """[...document.querySelectorAll("main :is(td, button, a, select, input)")]
      .filter((each) => each.getBoundingClientRect().right > 360 || (each.matches("td:not(.clipped, .name)")
        && each.scrollWidth > each.clientWidth + 1)).map((each) => each.outerHTML)"""
    for number, name in enumerate(PAGES):
        await button(page, "Menu").press("Enter")
        for _ in range(number + 1):
            await page.keyboard.press("Tab")
        await page.keyboard.press("Enter")
        await expect(page.locator("#title")).to_have_text(name)
        await expect(page.locator("tbody tr, .approval").first).to_be_visible()
        await expect(page.locator("#sidebar")).to_be_hidden()
        assert await page.evaluate(overflowing) == []
