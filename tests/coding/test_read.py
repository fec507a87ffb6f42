import base64
import os
import re
import shutil

import pytest

from repertory.extensions.coding import Coding
from support.obedient import call, obedient_harness
from support.prefixes import FACTORIES

TEXT = "Café menu\n\n  crème brûlée 🍮\nend\n"
PNG = base64.b64decode("iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==")


@pytest.mark.parametrize("kind", FACTORIES)
async def test_files_read_alike_however_they_were_saved(chat, folder):
    for encoding, ending in [("utf-8", "\n"), ("utf-8", "\r\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")]:
        (folder / "menu du café.txt").write_text(TEXT, encoding, newline=ending)
        assert (await call(chat, "read", path="menu du café.txt")).text == TEXT


async def test_offset_and_limit(chat, folder):
    (folder / "file").write_text("1\n2\n3\n4")
    assert (await call(chat, "read", path="file", offset=2, limit=2)).text == (
        "2\n3\n\n[Lines 2 to 3. Continue with offset=4.]"
    )
    assert (await call(chat, "read", path="file", offset=3, limit=2)).text == "3\n4"
    assert "the last line is 4" in (await call(chat, "read", path="file", offset=5)).text
    assert (await call(chat, "read", path="file", offset=0)).error == "invalid_arguments"


async def test_find_skips_on_to_a_line(chat, folder):
    # The second match lies across two chunks of the file.
    (folder / "file").write_text("a needle\n" + "hay\n" * 65_533 + "needle b\nend\n")
    assert (await call(chat, "read", path="file", find="needle", limit=1)).text == (
        "[Found in line 1.]\na needle\n\n[Lines 1 to 1. Continue with offset=2.]"
    )
    assert (await call(chat, "read", path="file", find="needle", offset=2)).text == (
        "[Found in line 65535.]\nneedle b\nend\n"
    )
    assert "No line from the offset on holds 'pin'" in (await call(chat, "read", path="file", find="pin")).text


@pytest.mark.parametrize(("count", "width"), [(5000, 1), (3000, 60)])
async def test_pages_add_up_to_the_file(chat, folder, count, width):
    text = "".join(f"{number}{'é' * width}\n" for number in range(count))
    (folder / "file").write_text(text, newline="\r\n")
    pages, offset = [], 1
    while offset:
        page = (await call(chat, "read", path="file", offset=offset)).text
        more = re.search(r"\n\[Lines \d+ to \d+\. Continue with offset=(\d+)\.\]$", page)
        pages.append(page[: more.start()] if more else page)
        offset = more and int(more[1])
    assert len(pages) > 2
    assert "".join(pages) == text


async def test_a_very_long_line_is_cut_between_characters(chat, folder):
    (folder / "file").write_text("a" + "é" * 500_000 + "\nnext\n")
    assert re.fullmatch(r"aé+\n\n\[Line 1 is cut .* offset=2\.\]", (await call(chat, "read", path="file")).text)
    assert (await call(chat, "read", path="file", offset=2)).text == "next\n"


@pytest.mark.parametrize("kind", ["local", "like-ssh"])
async def test_a_huge_file_is_read_only_as_far_as_the_page(chat, folder):
    with (folder / "file").open("wb") as file:
        file.write(b"line\n" * 100_000)
        file.truncate(2**40)
    assert (await call(chat, "read", path="file", limit=1)).text.startswith("line\n\n[Lines 1 to 1.")


async def test_an_image_reaches_the_model(chat, folder, model):
    (folder / "shot").write_bytes(PNG)
    await call(chat, "read", path="shot")
    assert [(image.media_type, image.data) for image in model.requests[-1].messages[-1].images] == [("image/png", PNG)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\x7fELF\x02\x01\x01\0\0", "is a binary file"),
        (TEXT.encode("utf-16"), "UTF-16"),
        ("one\r\ncafé\r\n".encode("cp1252"), "not UTF-8 text: line 2 has the byte 0xe9"),
        (PNG + bytes(4_000_000), "Scale it down"),
    ],
    ids=["binary", "utf-16", "cp1252", "large-image"],
)
async def test_what_cannot_be_shown_is_named(chat, folder, content, cause):
    (folder / "file").write_bytes(content)
    result = await call(chat, "read", path="file")
    assert result.error == "tool_error"
    assert cause in result.text


@pytest.mark.parametrize("kind", ["local", "like-ssh"])
async def test_directories_and_empty_or_missing_files(chat, folder):
    (folder / "it's/sub").mkdir(parents=True)
    (folder / "it's/empty").touch()
    assert (await call(chat, "read", path="it's")).text == "empty\nsub/\n"
    assert (await call(chat, "read", path="it's/empty")).text == "[The file is empty.]"
    assert "Cannot read nope: No such file or directory" in (await call(chat, "read", path="nope")).text


async def test_the_read_only_tools_search_and_cannot_write(folder):
    (folder / "a file.py").write_text("x = 1\n-v $(touch made)\n")
    async with obedient_harness(Coding(read_only=True), directory=folder) as harness:
        chat = await harness.conversation("review")
        assert (await call(chat, "grep", pattern=r"-v \$\(touch made\)")).text == "./a file.py:2:-v $(touch made)\n"
        assert (await call(chat, "grep", pattern="$(touch made)")).text == "[No line matches.]"
        assert (await call(chat, "grep", pattern="(")).error == "tool_error"
        assert (await call(chat, "bash", command="touch made")).error == "tool_unavailable"
        assert (await call(chat, "write", path="made", content="")).error == "tool_unavailable"
    assert [path.name for path in folder.iterdir()] == ["a file.py"]


@pytest.mark.skipif(not shutil.which("busybox"), reason="needs BusyBox")
async def test_grep_works_with_busybox(folder, tmp_path, monkeypatch):
    (folder / "-").write_text("needle\n")
    (tmp_path / "grep").symlink_to(shutil.which("busybox"))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    async with obedient_harness(Coding(read_only=True), directory=folder) as harness:
        chat = await harness.conversation("chat")
        for path in (".", "-"):
            assert (await call(chat, "grep", pattern="ne+dle", path=path)).text == "./-:1:needle\n"
