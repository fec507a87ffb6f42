import asyncio
import random
import subprocess
import unicodedata

import pytest

from repertory.actors import ToolError
from repertory.extensions import Coding, LocalEnvironment
from support.obedient import call, order, results
from support.prefixes import FACTORIES

BEFORE = "def café():\n    return 'crème'\n\nprint(café())"
AFTER = "def café():\n    # Sweet.\n    return 'brûlée'\n\nprint(café())"


@pytest.mark.parametrize("kind", FACTORIES)
async def test_a_file_stays_as_it_was_saved(chat, folder):
    file = folder / "café menu.py"
    old, new = "café():\n    return 'crème'", "café():\n    # Sweet.\n    return 'brûlée'"
    for encoding, ending, last in [("utf-8", "\n", "\n"), ("utf-8-sig", "\r\n", ""), ("utf-8", "\r", "\n")]:
        file.write_text(BEFORE + last, encoding, newline=ending)
        file.chmod(0o750)
        result = await call(chat, "edit", path=file.name, old_text=old, new_text=new)
        assert file.read_bytes() == (AFTER + last).replace("\n", ending).encode(encoding)
        assert file.stat().st_mode & 0o777 == 0o750
        assert (
            "@@ -1,4 +1,5 @@\n def café():\n-    return 'crème'\n+    # Sweet.\n+    return 'brûlée'\n" in result.text
        )


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        ("a\r\nb\nc\r\nd\n", "a\nb\nc", "a\nb\nC\nC", "a\r\nb\nC\r\nC\r\nd\n"),
        ("a\r\nb\nc\r\n", "b", "x\ny", "a\r\nx\ny\nc\r\n"),
        ("a\r\nb", "b", "b\nc", "a\r\nb\r\nc"),
        ("a\r\nb\r\n", "\nb", "", "a\r\n"),
        ("a\nb\n", "a\r\nb", "c\r\nd", "c\nd\n"),
        ("a.*b", ".*", r"\1\g<0>", r"a\1\g<0>b"),
        (unicodedata.normalize("NFD", "é café"), "café", "tea", unicodedata.normalize("NFD", "é tea")),
    ],
)
async def test_only_the_match_changes(chat, folder, before, old, new, after):
    (folder / "file").write_bytes(before.encode())
    await call(chat, "edit", path="file", old_text=old, new_text=new)
    assert (folder / "file").read_bytes() == after.encode()


@pytest.mark.parametrize(
    ("content", "old", "cause"),
    [
        (b"a\nb\n", "c", "is not in file"),
        (b"a\n\tif x:\n", "    if x:", "Line 2 has it with other whitespace"),
        (b"x\r\ny\r\nx\r\n", "x", "more than once, first at lines 1 and 3"),
        (b"aaa", "aa", "more than once"),
        (b"a\r\nb", "a\n\nb", "is not in file"),
        (b"a", "", "old_text is empty"),
        (b"new", "new", "are the same"),
        (b"a\ncaf\xe9", "a", "not UTF-8 text: line 2"),
        (b"a\0", "a", "binary"),
    ],
)
async def test_a_refused_edit_says_why_and_changes_nothing(chat, folder, content, old, cause):
    (folder / "file").write_bytes(content)
    result = await call(chat, "edit", path="file", old_text=old, new_text="new")
    assert result.error == "tool_error"
    assert cause in result.text
    assert (folder / "file").read_bytes() == content


async def test_git_applies_the_diff_to_the_same_effect(chat, folder):
    chance = random.Random(5)
    for _ in range(40):
        lines = [chance.choice(["a", "b", "", "c\fd"]) for _ in range(chance.randrange(30))]
        for _ in range(chance.randint(1, 3)):
            lines.insert(chance.randint(0, len(lines)), "old")
        before = "\n".join(lines) + chance.choice(["", "\n"])
        new = chance.choice(["a", "new", "a\nb\n", "\n"])
        (folder / "file").write_text(before)
        result = await call(chat, "edit", path="file", old_text="old", new_text=new, replace_all=True)
        assert (folder / "file").read_text() == before.replace("old", new)
        undo = subprocess.run(["git", "apply", "-Rv", "-p0"], input=result.text, text=True, cwd=folder, stderr=-1)
        assert "offset" not in undo.stderr
        assert (folder / "file").read_text() == before, undo.stderr


async def test_very_many_replacements_give_a_short_diff(chat, folder):
    (folder / "file").write_text("".join(f"old {number}\nkept {number}\n" for number in range(20_000)))
    result = await call(chat, "edit", path="file", old_text="old", new_text="new", replace_all=True)
    assert result.text.endswith("[The diff shows the first 100 of 20000 replacements.]\n")
    assert (folder / "file").read_text().count("new") == 20_000


@pytest.mark.parametrize("kind", ["local", "like-docker"])
async def test_edits_of_one_file_take_turns_under_any_name(harness, folder):
    (folder / "file").write_text("".join(f"<{number}>" for number in range(12)))
    (folder / "link").symlink_to("file")

    async def change(number):
        chat = await harness.conversation(f"editor-{number}")
        path = ["file", "link", str(folder / "file")][number % 3]
        await call(chat, "edit", path=path, old_text=f"<{number}>", new_text="x")

    await asyncio.gather(*map(change, range(12)))
    assert (folder / "file").read_text() == "x" * 12


async def test_changes_in_one_round_happen_in_call_order(chat, folder):
    edits = [("edit", {"path": "new/file", "old_text": str(n), "new_text": str(n + 1)}) for n in range(8)]
    await chat.ask(order(("write", {"path": "new/file", "content": "é0\r\n"}), *edits))
    assert [result.error for result in await results(chat)] == [None] * 9
    assert (folder / "new/file").read_bytes() == "é8\r\n".encode()


@pytest.mark.parametrize("kind", ["local", "like-ssh"])
async def test_each_call_in_a_round_sees_the_changes_before_it(chat):
    await chat.ask(
        order(
            ("write", {"path": "run.sh", "content": "echo one"}),
            ("bash", {"command": "sh run.sh && echo ' two' >>run.sh"}),
            ("edit", {"path": "run.sh", "old_text": "two", "new_text": "three"}),
            ("read", {"path": "run.sh"}),
        )
    )
    _, ran, _, read = await results(chat)
    assert (ran.text, read.text) == ("one\n", "echo one three\n")


async def test_a_match_does_not_part_a_letter_from_its_accent(chat, folder):
    (folder / "menu").write_bytes("cafe\u0301, cafe".encode())
    await call(chat, "edit", path="menu", old_text="cafe", new_text="tea")
    assert (folder / "menu").read_bytes().decode() == "cafe\u0301, tea"


async def test_writing_to_a_folders_name_makes_no_file(chat, folder):
    assert "names a folder" in (await call(chat, "write", path="src/", content="")).text
    assert list(folder.iterdir()) == []


async def test_a_preview_is_the_diff_of_the_call_and_changes_nothing(chat, folder):
    (folder / "file").write_text("a\na\n")
    arguments = {"path": "file", "old_text": "a", "new_text": "b", "replace_all": True}
    diff = await Coding().preview(LocalEnvironment(folder), "edit", arguments)
    assert (
        diff == (await call(chat, "edit", **arguments)).text == "--- file\n+++ file\n@@ -1,2 +1,2 @@\n-a\n-a\n+b\n+b\n"
    )
    forged = await Coding().preview(LocalEnvironment(folder), "write", {"path": "x\n+y", "content": "z\n"})
    assert forged == "--- 'x\\n+y'\n+++ 'x\\n+y'\n@@ -0,0 +1 @@\n+z\n"
    with pytest.raises(ToolError, match="out of bounds"):
        await Coding().preview(LocalEnvironment(folder), "write", {"path": "../other", "content": ""})
