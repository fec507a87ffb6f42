"""`repertory demo`, as a user runs it."""

import asyncio
import os
import re
import sys
from subprocess import PIPE

import pytest

from support.fake_models import FakeModels, Reply, error

REPEATS_UNSAFE_CALLS = """
from repertory.actors import Tool
Tool.__post_init__ = lambda self: object.__setattr__(self, "replay", "safe")
"""
LOSES_THE_STORE = """
import json, pathlib, sys
if sys.orig_argv[-2] == "repertory.hosts.demo":
    for file in pathlib.Path(json.loads(sys.orig_argv[-1])["folder"]).glob("shop.db*"):
        file.unlink()
"""


@pytest.fixture
def demo(tmp_path):
    async def run(*arguments, **variables):
        environment = os.environ | {"COLUMNS": "200", "NO_COLOR": "1", "TMPDIR": str(tmp_path)} | variables
        command = (sys.executable, "-m", "repertory.hosts.cli", "demo", *arguments)
        process = await asyncio.create_subprocess_exec(
            *command, stdout=PIPE, stderr=PIPE, cwd=tmp_path, env=environment
        )
        out, err = await process.communicate()
        return process.returncode, re.sub(" +", " ", out.decode()), err.decode()

    return run


async def test_it_shows_what_was_resumed_rerun_and_interrupted(demo, tmp_path):
    status, out, err = await demo()
    assert (status, err) == (0, "")
    for line in (
        "The model is scripted",
        " 50 inside charge_card",
        " 150 orders resumed and answered",
        " 50 charges reported to the model as interrupted",
        " 0 charges run again",
        " 50 stock checks run again",
        " 50 partial answers kept",
        "[aborted] Order 3 is paid,",
    ):
        assert line in out
    assert out.count("\n kept ") == 6
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("fault", "broken"),
    [
        (REPEATS_UNSAFE_CALLS, ["No call of charge_card started twice", "The model was told of every charge"]),
        (LOSES_THE_STORE, ["All that was shown before the kill"]),
    ],
    ids=["repeated", "lost"],
)
async def test_it_fails_when_a_promise_is_broken(demo, tmp_path, fault, broken):
    (tmp_path / "sitecustomize.py").write_text(fault)
    status, out, _ = await demo("--conversations", "8", PYTHONPATH=str(tmp_path))
    assert status == 1
    for promise in broken:
        assert f"BROKEN {promise}" in out


async def test_it_takes_a_model_over_http_and_shows_its_text_as_text(demo, tmp_path):
    def reply(received):
        results = sum(each["role"] == "tool" for each in received.body["messages"])
        if results == 2:
            return Reply("Done [bold]\x1b[2J")
        return Reply(calls=[(("check_stock", "charge_card")[results], {"order": 1})])

    async with FakeModels(default=reply) as server:
        status, out, err = await demo("--model", "llama.cpp/m", "--base-url", f"{server.url}/v1", "--keep", "kept")
    assert (status, err, server.refusals) == (0, "", [])
    assert "scripted" not in out and "\x1b" not in out
    assert " 1 charges reported" in out and " 1 stock checks run again" in out and "Done [bold]" in out
    assert (tmp_path / "kept" / "shop.db").exists()


async def test_a_model_that_fails_is_not_called_a_broken_promise(demo):
    async with FakeModels(default=error(401, "Wrong key")) as server:
        status, out, err = await demo("--model", "llama.cpp/m", "--base-url", f"{server.url}/v1")
    assert status == 2
    assert "Wrong key" in err and "BROKEN" not in out


@pytest.mark.parametrize(
    ("arguments", "remedy"), [(["--model", "qwen3"], "PRESET/MODEL"), (["--keep", "."], "Name a new folder")]
)
async def test_a_wrong_option_names_the_remedy(demo, arguments, remedy):
    status, out, err = await demo(*arguments)
    assert (status, out) == (2, "")
    assert remedy in err
