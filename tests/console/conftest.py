import os
import shutil

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from support.browsing import go
from support.porter import porter
from support.servers import TOKEN, serving

TIMEOUT = 60_000
BROWSERS = ["chromium-headless-shell", "chromium", "chromium-browser"]  # The first draws no window, and is quicker.
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        (pytest.fail if os.environ.get("REPERTORY_REQUIRE_SERVICES") == "1" else pytest.skip)("No chromium on PATH.")
    expect.set_options(timeout=TIMEOUT)
    async with async_playwright() as playwright:
        launched = await playwright.chromium.launch(executable_path=path, args=QUIET)
        yield launched
        await launched.close()


@pytest.fixture(scope="session")
def contexts():
    """By `bypass_csp`. One takes long to start, and tests share nothing through it, since each has its own port."""
    return {}


@pytest_asyncio.fixture(loop_scope="session")
async def visit(browser, contexts):
    """Opens a page. The test fails if one throws, breaks the content policy, or asks for anything from elsewhere."""
    pages, faults = [], []

    async def open_page(url, name=None, token=TOKEN, *, bypass_csp=False, viewport=None):
        if bypass_csp not in contexts:
            contexts[bypass_csp] = await browser.new_context(
                bypass_csp=bypass_csp,
                locale="en-US",
                reduced_motion="reduce",
                permissions=["clipboard-read", "clipboard-write"],
            )
            await contexts[bypass_csp].new_page()  # Its window would close with its last page.
        pages.append(page := await contexts[bypass_csp].new_page())
        page.set_default_timeout(TIMEOUT)
        if viewport:
            await page.set_viewport_size(viewport)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith((url, "data:")) or faults.append(request.url))
        await page.goto(f"{url}/#token={token}" if token else f"{url}/")
        if name is not None:
            await expect(page.locator("#app")).to_be_visible()
            await go(page, name)
            await expect(page.locator("#title")).to_have_text(name)
        return page

    yield open_page
    for page in pages:
        await page.close()
    assert faults == []


@pytest_asyncio.fixture(loop_scope="session")
async def served(tmp_path):
    async with serving(porter(tmp_path, "memory:", close_grace=0)) as server:
        yield server
