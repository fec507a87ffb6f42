"""A click does what the person saw, nothing that was typed is lost, and the page tells the truth."""

import asyncio
import re
from contextlib import AsyncExitStack

import pytest
import pytest_asyncio
from playwright.async_api import expect

from repertory.actors import Agent, Budget
from repertory.extensions import Approvals
from repertory.extensions.testing import FakeClock
from repertory.hosts.server import Caller
from support.agents import make_harness
from support.browsing import button, go, let_pass, message_box, say
from support.desk import World, desk
from support.porter import until
from support.restarts import DELEGATE, hand_over, team
from support.servers import serving

pytestmark = pytest.mark.asyncio(loop_scope="session")


class Host:
    """A server that can be stopped, and started again on its port."""

    def __init__(self, store):
        self.world, self._store, self._port, self._stack = World(), store, 0, AsyncExitStack()

    async def start(self):
        served = await self._stack.enter_async_context(serving(desk(self._store, self.world), port=self._port))
        self.harness, self.url, self._port = served.harness, served.url, served.port

    async def stop(self):
        await self._stack.aclose()

    async def chat(self, name, *messages, **options):
        chat = await self.harness.conversation(name, **options)
        for each in messages:
            await chat.submit(each)
        return chat


@pytest_asyncio.fixture(loop_scope="session")
async def host(tmp_path):
    await (host := Host(tmp_path / "desk.db")).start()
    yield host
    await host.stop()


async def asking(host, name, *amounts):
    chat = await host.chat(name, "pay " + " ".join(map(str, amounts)))
    await until(chat, lambda view: sum(bool(each["sleep"]) for each in view["tools"]) == len(amounts))
    return chat


async def aim_at(target):
    """Rests the pointer on a button, and gives its place."""
    await expect(target).to_be_enabled()
    await target.hover()
    box = await target.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def second_half_of_a_double_click(page):
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)


async def click_as_it_slides_under(page, place, selector):
    """Clicks in the very frame in which another button has come to lie at that place."""
    await page.evaluate(
        """async ([[x, y], selector]) => {
          while (!document.elementFromPoint(x, y).matches(selector)) await new Promise(requestAnimationFrame);
          for (const type of ["pointerdown", "click"]) {
            document.elementFromPoint(x, y).dispatchEvent(new PointerEvent(type, { bubbles: true, detail: 1 }));
          }
        }""",
        [place, selector],
    )
    await expect(page.locator("#notice")).to_contain_text("nothing was done")


# A click hits what slid under it.


async def test_a_double_click_makes_one_payment(visit, host):
    await asking(host, "bills", 1, 2, 3)
    page = await visit(host.url, "bills")
    await expect(page.locator("#asking")).to_have_text("3 calls wait for approval.")
    await button(page, "Allow").first.dblclick(delay=100)
    await expect(page.locator(".approval").first).to_contain_text("allowed by owner")
    await second_half_of_a_double_click(page)
    await expect(page.locator(".call").first).to_contain_text("Paid 1.")
    assert [each.arguments["amount"] for each in await Approvals.pending(host.harness)] == [2, 3]
    assert host.world.paid == [1]


async def test_a_card_that_another_decides_keeps_its_place_under_the_pointer(visit, host):
    await asking(host, "bills", 1, 2, 3)
    page = await visit(host.url, "bills")
    await go(page, "Approvals")
    place = await aim_at(button(page, "Allow").first)
    await Approvals.deny(host.harness, (await Approvals.pending(host.harness))[0], by="max")
    await expect(page.locator(".approval").first).to_contain_text("denied by max")
    await let_pass(page, 60)
    await aim_at(button(page, "Dismiss"))
    await page.mouse.move(*place)
    sliding = asyncio.create_task(click_as_it_slides_under(page, place, "button.primary"))
    await page.mouse.click(*place)
    await sliding
    await expect(page.locator(".approval")).to_have_count(2)
    assert (len(await Approvals.pending(host.harness)), host.world.paid) == (2, [])


async def test_withdraw_and_the_trees_cross_do_not_hit_the_next_row(visit, host):
    chat = await asking(host, "bills", 1, 2, 3)
    queued = [await chat.submit(each) for each in ("one", "two", "three")]
    page = await visit(host.url, "bills")
    place = await aim_at(button(page, "Withdraw").last)
    await queued[2].withdraw()
    await click_as_it_slides_under(page, place, "li:nth-child(2) button")
    await button(page, "Withdraw").first.dblclick(delay=100)
    await expect(page.locator("#inbox li")).to_contain_text(["withdrawnone", "queuedtwo"])

    first, second, third = await Approvals.pending(host.harness)
    place = await aim_at(button(page, f"Abort pay {first.id}"))
    await page.mouse.click(*place)
    await click_as_it_slides_under(page, place, f'[aria-label="Abort pay {second.id}"]')
    await aim_at(button(page, f"Abort pay {second.id}"))
    await second_half_of_a_double_click(page)
    await button(page, f"Abort pay {third.id}").click()
    await expect(page.locator("#tasks li")).to_have_count(2)
    assert await Approvals.pending(host.harness) == [second]


async def test_one_failure_is_retried_once_however_many_click(visit, host):
    chat = await host.chat("broken", "fail")
    late = await visit(host.url, "broken")
    held = asyncio.Queue()
    await late.route("**/retry", held.put)
    await button(late, "Retry").click()
    page = await visit(host.url, "broken")
    await button(page, "Retry").dblclick(delay=100)
    await expect(page.locator(".failure")).to_have_count(2)
    await aim_at(button(page, "Retry"))
    await second_half_of_a_double_click(page)
    async with late.expect_response("**/retry"):
        await (await held.get()).continue_()
    await chat.idle()
    assert len([each async for each in chat.entries() if each.error]) == 2


async def test_a_late_abort_spares_the_next_run(visit, host):
    chat = await host.chat("busy", "hang")
    page, held = await visit(host.url, "busy"), asyncio.Queue()
    await page.route(re.compile("/abort"), held.put)
    await button(page, "Abort").click()
    await expect(page.locator("#composer")).to_contain_text("Sending Abort…")
    await chat.abort()
    await chat.submit("hang")
    async with page.expect_response(re.compile("/abort")):
        await (await held.get()).continue_()
    assert not (await (await host.harness.task((await chat.info()).run_id)).info()).aborting


# Decisions in an outage.


async def test_a_decision_in_an_outage_locks_its_card_and_stands(visit, host):
    await asking(host, "bills", 1, 2)
    page = await visit(host.url, "bills")
    given_up, card = page.locator(".approval").first, page.locator(".approval").last
    await expect(page.locator(".approval")).to_have_count(2)
    await host.stop()
    await button(given_up, "Allow").click()
    await let_pass(page, 61)
    await expect(given_up).to_contain_text("Allow was not confirmed. The server cannot be reached.")
    await expect(button(given_up, "Deny")).to_be_enabled()
    await button(card, "Deny").click()
    await expect(card).to_contain_text("Sending Deny… It waits for the server.")
    await button(card, "Allow").click(force=True)
    await expect(card.get_by_label("Arguments")).not_to_be_editable()
    await host.start()
    await expect(page.locator(".decision")).to_have_text(["owner denied pay(amount: 2)"])
    assert (len(await Approvals.pending(host.harness)), host.world.paid) == (1, [])


# The record.


async def test_the_record_says_who_decided_what_and_what_ran(visit, host):
    await asking(host, "bills", 500, 7)
    page = await visit(host.url, "bills")
    await page.get_by_label("Arguments").first.fill('{"amount": "all"}')
    await button(page, "Allow").first.click()
    await expect(page.locator(".approval").first).to_contain_text("Allow was refused. The edited arguments do not fit")
    await page.get_by_label("Arguments").first.fill('{"amount": 50}')
    await button(page, "Allow").first.click()
    await expect(page.locator(".call").first.locator("summary")).to_have_text("payamount: 50editeddone")

    async def lose_the_race(route):
        await Approvals.allow(host.harness, route.request.url.rpartition("/")[2], arguments={"amount": 6}, by="max")
        await route.continue_()

    await page.route("**/approvals/t*", lose_the_race, times=1)
    await button(page, "Deny").click()
    lost = page.locator(".approval").last
    await expect(lost).to_contain_text("allowed by max. Your Deny came too late, and changed nothing.")
    await expect(lost.get_by_label("Arguments")).to_have_value('{\n  "amount": 6\n}')
    await page.reload()
    await expect(page.locator(".decision")).to_have_text(
        ["owner allowed pay(amount: 50) in place of amount: 500", "max allowed pay(amount: 6) in place of amount: 7"]
    )
    assert host.world.paid == [50, 6]


# Typed text is lost.


async def test_withdrawn_messages_drafts_and_edits_are_kept(visit, host):
    await host.chat("other")
    await asking(host, "bills", 5)
    page = await visit(host.url, "bills")
    texts = ["    if first:\n        go()", "second", "third"]
    for each in texts:
        await say(page, each, "Alt+Enter")
    await expect(button(page, "Withdraw")).to_have_count(3)
    await button(page, "Withdraw").nth(1).click()
    await message_box(page).fill("  a draft")
    await page.get_by_label("Arguments").fill('{"amount": 4')
    await page.get_by_label("Reason").fill("Too much")
    await go(page, "other")
    await expect(message_box(page)).to_have_value("")
    await page.go_back()
    await page.reload()
    await expect(message_box(page)).to_have_value("  a draft")
    await expect(page.get_by_label("Arguments")).to_have_value('{"amount": 4')
    await expect(page.get_by_label("Reason")).to_have_value("Too much")

    await button(page, "Abort").click()
    await expect(page.locator("#inbox .pill")).to_have_text(["withdrawn"] * 3)
    await page.reload()
    await expect(page.locator("#inbox bdi")).to_have_count(3)
    assert await page.locator("#inbox bdi").all_text_contents() == texts
    await button(page, "Send again").first.click()
    await expect(page.locator(".user")).to_have_count(2)
    assert await page.locator(".user p").last.text_content() == texts[0]
    await button(page, "Edit").first.click()
    await expect(message_box(page)).to_have_value("  a draft\nsecond")


async def test_messages_sent_in_an_outage_arrive_in_order_or_wait_for_the_person(visit, host):
    await host.chat("other")
    await host.chat("notes")
    page = await visit(host.url, "notes")
    await host.stop()
    for each in ("  one", "two"):
        await say(page, each)
    await go(page, "other")
    await let_pass(page, 61)
    await expect(page.locator("#conversations a", has_text="notes")).to_contain_text("not sent")
    for each in ("  three", "four"):
        await say(page, each, "Alt+Enter")
    await go(page, "notes")
    await expect(page.locator("#inbox .pill")).to_have_text(["not sent"] * 2)
    assert await page.locator("#inbox bdi").all_text_contents() == ["  one", "two"]
    await host.start()
    await button(page, "Send again").first.click()
    await expect(page.locator(".user p")).to_have_text(["one"])
    await go(page, "other")
    await expect(page.locator(".user p")).to_have_text(["three", "four"])
    assert await page.locator(".user p").first.text_content() == "  three"

    async def lose_the_reply(route):
        await route.fetch()
        await let_pass(page, 61)
        await route.abort()

    await page.route("**/submissions", lose_the_reply)
    await say(page, "five")
    await expect(page.locator(".user p")).to_have_text(["three", "four", "five"])
    await expect(page.locator("#inbox li")).to_have_count(0)


# Finding.


async def test_the_whole_store_is_searched_marked_and_ordered_by_activity(visit):
    clock = FakeClock()
    async with serving(desk(clock=clock)) as served:
        chats = await asyncio.gather(*(served.harness.conversation(f"ticket-{number}") for number in range(500)))
        await chats[7].ask("The <b>zeppelin</b> is late.")
        await asyncio.gather(*(chats[7].write("Since then.", kind="user") for _ in range(120)))
        page = await visit(served.url)
        search, links = page.get_by_role("searchbox"), page.locator("#conversations a")
        await expect(links).to_have_count(50)
        await page.keyboard.type("/ticket-42")
        await expect(links.locator("bdi")).to_have_text(["ticket-42", *(f"ticket-{n}" for n in range(429, 419, -1))])
        await search.press("Enter")
        await expect(page.locator("#title")).to_have_text("ticket-42")

        await search.fill("Zeppelin")
        await expect(links).to_contain_text([re.compile("ticket-7.*The <b>zeppelin</b> is late.")])
        await search.press("Enter")
        await expect(links).to_be_focused()
        await page.keyboard.press("Enter")
        await expect(page.locator(".found")).to_contain_text("Heard: The <b>zeppelin</b>")
        await expect(page.locator(".found")).to_be_in_viewport()

        await search.fill("")
        for number, text in ((1, "pay 1 2"), (2, "fail")):
            clock.advance(5)
            await chats[number].submit(text)
        await expect(links.nth(1)).to_have_accessible_name(re.compile("^failed ticket-2 "))
        await expect(links.nth(2)).to_have_accessible_name(re.compile("^needs approval ticket-1 "))
        await go(page, "Approvals 2")
        await expect(page.locator(".approval a")).to_have_text(["ticket-1"] * 2)


# No reason, no Retry.


async def test_each_end_without_an_answer_has_a_lasting_reason_and_a_retry(visit, host):
    agents = {
        "turn_limit": Agent(max_turns=1),
        "budget_exceeded": Agent(budget=Budget(turns=0)),
        "no_model": Agent(model="gone/model"),
        "aborted": Agent(),
    }
    for reason, agent in agents.items():
        chat = await host.chat(reason, "hang" if reason == "aborted" else "order 1", agent=agent)
        await (chat.abort() if reason == "aborted" else chat.idle())
    await host.stop()
    await host.start()
    page = await visit(host.url)
    for reason in agents:
        await go(page, reason)
        await expect(page.locator("#standing code")).to_have_text(reason)
        await expect(button(page.locator("#standing"), "Retry")).to_be_visible()
    await host.chat("undeployed", "Hello?", agent=Agent(model="missing/model"))
    await go(page, "undeployed")
    await expect(page.locator("#standing")).to_contain_text(re.compile("The run is blocked.*provider named 'missing'"))
    await go(page, "turn_limit")
    await expect(page.locator("#standing")).to_contain_text("max_turns (1)")
    await button(page, "Retry").click()
    await expect(page.locator("#entries")).to_contain_text("Heard: Order 1 has shipped.")
    await expect(page.locator("#standing")).to_have_count(0)


async def test_a_long_wait_and_a_cut_answer_say_so(visit, host):
    await host.chat("slow", "throttle")
    page = await visit(host.url, "slow")
    await expect(page.locator("#state")).to_have_text("waiting")
    await expect(page.locator("#standing")).to_contain_text(re.compile("next try is in (29|30) min.*429: too many"))
    host.world.mended = True
    await button(page, "Retry now").click()
    await expect(page.locator("#entries")).to_contain_text("Heard: throttle")
    await say(page, "ramble")
    await expect(page.locator("#standing")).to_contain_text("The answer was cut off")
    await button(page, "Continue").click()
    await expect(page.locator("#entries")).to_contain_text("Heard: Continue")
    await expect(page.locator(".assistant .pill")).to_have_text(["cut off"])


# Wrong state.


async def test_a_deleted_conversation_an_outage_and_a_subagents_approval(visit, host):
    doomed = await host.chat("doomed", "Hello.")
    await host.chat("boss", "delegate pay 5")
    page = await visit(host.url, "doomed")
    await message_box(page).fill("Half a thought")
    await doomed.delete()
    await expect(page.locator("#empty")).to_have_text("This conversation was deleted.")
    await expect(page.locator("#offline, #entries")).to_have_count(0)
    await expect(message_box(page)).to_have_value("Half a thought")

    await host.stop()
    await page.goto(f"{host.url}/#/boss")
    await let_pass(page, 3600)
    await expect(page.locator("#empty")).to_contain_text("as soon as the server is back")
    await host.start()
    await expect(page.locator("#state")).to_have_text("needs approval")
    await expect(page.locator("#conversations .dot.warn")).to_have_count(2)
    await expect(page.locator("#offline")).to_have_count(0)
    await page.locator(".approval a").click()
    await expect(page.locator("#title")).to_contain_text("Subagent")
    await expect(page.locator("#state")).to_have_text("needs approval")


async def test_an_approval_that_may_be_a_repeat_says_so(visit):
    async with serving(team()) as server:
        await (await server.client.conversation("boss")).submit(hand_over(DELEGATE, "pay"))
        page = await visit(server.url, "boss")
        await page.get_by_role("button", name="Allow").click()
        await expect(page.locator(".approval p.warn")).to_contain_text('pay {"cents": 5} was allowed')


# Another person's data.


async def test_the_next_person_in_a_tab_gets_nothing_of_the_last(visit):
    ada = Caller("ada", metadata={"tenant": "acme"})
    sessions = {"first": ada, "second": ada, "bo": Caller("bo", metadata={"tenant": "beta"})}

    async def revoke_and_sign_in(revoked, token):
        del sessions[revoked]
        await expect(page.get_by_label("Token")).to_be_visible()
        assert "merger" not in await page.content() + await page.title() + page.url
        await page.get_by_label("Token").fill(token)
        await page.keyboard.press("Enter")

    async with serving(desk(), authenticate=sessions.get) as served:
        await (await served.harness.conversation("merger", metadata=ada.metadata)).ask("The merger is on.")
        await served.harness.conversation("lunch", metadata={"tenant": "beta"})
        page = await visit(served.url, "merger", token="first")
        await page.goto(f"{served.url}/#/merger")
        await message_box(page).fill("About the merger")
        await revoke_and_sign_in("first", "second")
        await expect(message_box(page)).to_have_value("About the merger")

        await page.route("**/submissions", lambda route: route.abort())
        await say(page, "The merger's price")
        await revoke_and_sign_in("second", "bo")
        await expect(page.locator("#conversations bdi")).to_have_text(["lunch"])
        kept = await page.evaluate("JSON.stringify([sessionStorage, localStorage])")
        assert "merger" not in await page.content() + await page.title() + page.url + kept


# Markdown.


async def test_markdown_is_commonmark_and_has_a_raw_view_and_a_copy(visit, host):
    link = '<a href="{0}" title="{0}" target="_blank" rel="noopener noreferrer">{1}</a>'.format
    cases = {
        "**Use `**kwargs` here**": "<strong>Use <code>**kwargs</code> here</strong>",
        "Code:\n\n    if a:\n        b(*c, *d)": "Code:<pre>if a:\n    b(*c, *d)\n</pre>",
        "3. a\n   - b\n     - c\n4. d": '<ol start="3"><li>a<ul><li>b<ul><li>c</li></ul></li></ul></li><li>d</li></ol>',
        "See __init__.py, main.py and __this one__": "See __init__.py, main.py and <strong>this one</strong>",
        "*a **b** c* ~~d~~": "<em>a <strong>b</strong> c</em> <s>d</s>",
        "snake_case_name, 2 * 3 * 4, \\*x\\*, _y_": "snake_case_name, 2 * 3 * 4, *x*, <em>y</em>",
        "See https://example.org/a_(b).": f"See {link('https://example.org/a_(b)', 'https://example.org/a_(b)')}.",
        "![cat](https://example.org/c.png)": link("https://example.org/c.png", "cat"),
        "# A\r\nb\n\n> c\n\n---": "<h2>A</h2>b<blockquote>c</blockquote><hr>",
        "````md\n```\n<b>\n````": "<pre>```\n&lt;b&gt;\n</pre>",
        "|a|b|\n|-|-:|\n|1\\|2|3|": (
            '<table><thead><tr><th>a</th><th class="right">b</th></tr></thead>'
            '<tbody><tr><td>1|2</td><td class="right">3</td></tr></tbody></table>'
        ),
    }
    await (await host.chat("styles", *(f"say {each}" for each in cases))).idle()
    page = await visit(host.url, "styles")
    await expect(page.locator(".markdown table")).to_be_visible()
    await expect(page.locator(".unparsed")).to_have_count(0)
    drawn = await page.locator(".markdown").evaluate_all("(all) => all.map((each) => each.innerHTML)")
    assert dict(zip(cases, (re.sub("</?p( dir=.auto.)?>", "", each) for each in drawn), strict=True)) == cases
    answer, source = page.locator(".assistant").nth(1), list(cases)[1]
    await button(answer, "Raw").click()
    await expect(answer.locator(".raw")).to_have_js_property("textContent", source)
    await button(answer, "Copy").click()
    await expect(button(answer, "Copied")).to_be_visible()
    assert await page.evaluate("navigator.clipboard.readText()") == source


async def test_an_answer_is_markdown_while_it_is_written(visit):
    pieces = asyncio.Queue()

    async def reply(request):
        while piece := await pieces.get():
            yield piece

    async with serving(make_harness(reply=reply)) as served:
        await (await served.harness.conversation("live")).submit("Go.")
        page = await visit(served.url, "live")
        pieces.put_nowait("- **one**\n- tw")
        await expect(page.locator("#streaming li")).to_have_text(["one", "tw"])
        await page.route("**/markdown", lambda route: route.abort())
        pieces.put_nowait("o *and*")
        await expect(page.locator("#streaming li")).to_have_text(["one", "two *and*"])
        await page.unroute("**/markdown")
        pieces.put_nowait(None)
        await expect(page.locator("#entries li")).to_have_text(["one", "two and"])
