"""The file tools stay inside the agent's directory."""

import os
import shutil

import pytest

from repertory.actors import InvalidInput
from repertory.extensions import Coding
from support.obedient import call, obedient_harness
from support.prefixes import FACTORIES

ARGUMENTS = {
    "read": {},
    "grep": {"pattern": "hush"},
    "write": {"content": "changed"},
    "edit": {"old_text": "hush", "new_text": "changed"},
}


def with_every_tool(directory, allow_paths=(), **options):
    extensions = Coding(allow_paths=allow_paths), Coding(read_only=True, allow_paths=allow_paths)
    return obedient_harness(*extensions, directory=directory, **options)


@pytest.fixture
def beside(folder):
    """Its name starts with the directory's, and links lead to it from there."""
    beside = folder.with_name(folder.name + " 2")
    beside.mkdir()
    (beside / "notes").write_text("hush\n")
    for name, target in {
        "file": beside / "notes",
        "folder": beside,
        "dangling": beside / "new",
        "loop": "loop",
    }.items():
        (folder / name).symlink_to(target)
    return beside


@pytest.mark.parametrize("kind", ["local", "like-docker"])
@pytest.mark.parametrize("name", ARGUMENTS)
async def test_no_path_leads_outside(folder, beside, kind, name, monkeypatch):
    monkeypatch.setenv("HOME", str(beside))
    plain = [
        f"../{beside.name}/notes",
        f"{beside}/notes",
        "~/notes",
        "..",
        "file",
        "folder",
        "folder/notes",
        "dangling",
    ]
    async with with_every_tool(folder, environment=FACTORIES[kind]) as harness:
        chat = await harness.root()
        for path in [*plain, "missing/../file", "loop/../file", "missing/../folder/notes"]:
            result = await call(chat, name, path=path, **ARGUMENTS[name])
            assert (result.error, "hush" in result.text) == ("tool_error", False), path
            assert path not in plain or f"Stay inside {folder}." in result.text
    assert [(path.name, path.read_text()) for path in beside.iterdir()] == [("notes", "hush\n")]


@pytest.mark.parametrize("busybox", [False, True])
async def test_a_search_follows_no_link(folder, beside, tmp_path, monkeypatch, busybox):
    if busybox:
        for name in ("grep", "find"):
            (tmp_path / name).symlink_to(shutil.which("busybox") or pytest.skip("needs BusyBox"))
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (folder / ".git").mkdir()
    (folder / ".git/log").write_text("hush, history\n")
    (folder / "own").write_text("hush, baby\n")
    async with with_every_tool(folder) as harness:
        chat = await harness.root()
        assert (await call(chat, "grep", pattern="hush")).text == "./own:1:hush, baby\n"
        assert (await call(chat, "grep", pattern="hush", path=".git")).text == "./.git/log:1:hush, history\n"


async def test_links_that_stay_inside_are_followed(folder, tmp_path):
    (tmp_path / "alias").symlink_to(folder)
    (folder / "link").symlink_to("real")
    async with with_every_tool(tmp_path / "alias") as harness:
        chat = await harness.root()
        await call(chat, "write", path="link", content="here")
        assert (await call(chat, "read", path=f"{folder}/real")).text == "here"


async def test_the_app_can_allow_more(folder, beside):
    async with with_every_tool(folder, [beside]) as harness:
        chat = await harness.root()
        assert (await call(chat, "grep", path="folder", pattern="hush")).text == f"{beside}/notes:1:hush\n"
        await call(chat, "edit", path="file", **ARGUMENTS["edit"])
        assert (await call(chat, "read", path=f"{beside}/notes")).text == "changed\n"
        assert "out of bounds" in (await call(chat, "read", path="..")).text


def test_one_allowed_path_is_not_taken_for_its_letters():
    with pytest.raises(InvalidInput, match=r"allow_paths=\['/srv'\]"):
        Coding(allow_paths="/srv")


async def test_with_no_directory_no_tool_acts(beside, monkeypatch):
    monkeypatch.chdir(beside)
    async with with_every_tool(None) as harness:
        chat = await harness.root()
        results = [await call(chat, name, path="notes", **arguments) for name, arguments in ARGUMENTS.items()]
        results.append(await call(chat, "bash", command="rm notes"))
    assert all("Agent(directory=" in result.text for result in results)
    assert (beside / "notes").read_text() == "hush\n"


async def test_a_nul_is_explained_to_the_model(chat):
    assert "NUL character" in (await call(chat, "read", path="a\0")).text
    assert "NUL character" in (await call(chat, "bash", command="a\0")).text
