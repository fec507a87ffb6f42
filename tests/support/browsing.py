"""What a person does in the console."""


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def message_box(page):
    return page.get_by_role("textbox", name="Message")


async def say(page, text, key="Enter"):
    await message_box(page).fill(text)
    await message_box(page).press(key)


async def go(page, name):
    """Opens a page or a conversation from the sidebar."""
    await page.locator("#sidebar").get_by_role("link", name=name).click()


async def let_pass(page, seconds):
    await page.evaluate("(by) => { const before = Date.now; Date.now = () => before() + by; }", seconds * 1000)
