"""Each output class validates its own conversations, whatever other classes share its name."""

import json
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import pytest
from pydantic import AfterValidator, BaseModel, create_model, field_validator

from repertory.actors import Agent, Harness
from repertory.extensions import Scripted


def at_most(limit, cents):
    if cents > limit:
        raise ValueError("too much")
    return cents


def by_closure(limit):
    class Refund(BaseModel):
        cents: int

        @field_validator("cents")
        @classmethod
        def check(cls, cents):
            return at_most(limit, cents)

    return Refund


def by_class_variable(most):
    class Refund(BaseModel):
        limit: ClassVar = most
        cents: int

        @field_validator("cents")
        @classmethod
        def check(cls, cents):
            return at_most(cls.limit, cents)

    return Refund


def by_post_init(limit):
    @dataclass
    class Refund:
        cents: int

        def __post_init__(self):
            at_most(limit, self.cents)

    return Refund


def by_partial(limit):
    return create_model("Refund", cents=Annotated[int, AfterValidator(partial(at_most, limit))])


def by_code(limit):
    check = (lambda cents: at_most(10, cents)) if limit == 10 else (lambda cents: at_most(100, cents))
    return create_model("Refund", cents=Annotated[int, AfterValidator(check)])


def by_later_change(limit):
    limits = []
    made = create_model("Refund", cents=Annotated[int, AfterValidator(lambda cents: at_most(limits[0], cents))])
    Agent(output=made)
    limits.append(limit)
    return made


def by_annotation(limit):
    return Annotated[by_closure(limit), "anything"]


def generous_then_modest(request):
    return json.dumps({"cents": 5 if "too much" in request.messages[-1].text else 50})


@pytest.mark.parametrize(
    "make", [by_closure, by_class_variable, by_post_init, by_partial, by_code, by_later_change, by_annotation]
)
async def test_classes_of_one_name_keep_their_own_validators(make):
    requests = []
    model = Scripted(lambda request: requests.append(request) or generous_then_modest(request))
    async with Harness("memory:", providers={"test": model}, agent=Agent("test/model")) as harness:
        chats = [await harness.conversation(agent=Agent(output=make(limit))) for limit in (10, 100)]
        assert [json.loads((await each.ask("Refund?")).text)["cents"] for each in chats] == [5, 50]
    assert all(
        "cents" in repr(each) and "x-repertory" not in repr(each) and __name__ not in repr(each) for each in requests
    )


@pytest.mark.parametrize("make", [by_closure, by_class_variable, by_post_init, by_partial])
async def test_a_class_that_is_made_again_is_stored_as_the_same_agent(make):
    async with Harness("memory:") as harness:
        chats = [await harness.conversation(agent=Agent(output=make(7))) for _ in range(2)]
        assert await chats[0].agent() == await chats[1].agent()


SHAPES = """
from pydantic import BaseModel, field_validator

class Refund(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def check(cls, cents):
        assert cents <= {top}, "too much"
        return cents

def make(limit, allowed=frozenset("abcdef")):
    class Refund(BaseModel):
        cents: int

        @field_validator("cents")
        @classmethod
        def check(cls, cents):
            assert {check}, "too much"
            return cents

    return Refund
"""
PROGRAM = """
import asyncio, json, sys
from repertory.actors import Agent, Harness
from repertory.extensions import Scripted

def reply(request):
    return json.dumps({"cents": 5 if "too much" in request.messages[-1].text else 50})

async def main(outputs):
    async with Harness("store.db", providers={"test": Scripted(reply)}, agent=Agent("test/model")) as harness:
        for name in ("top", "low", "high"):
            chat = await harness.conversation(name, agent=Agent(output=outputs[name]) if outputs else None)
            print(json.loads((await chat.ask("Refund?")).text)["cents"])
    print("shapes" in sys.modules)
"""


def test_validators_outlast_restarts_and_edits(tmp_path):
    def run(ending, top=10, check="cents <= limit"):
        (tmp_path / "shapes.py").write_text(SHAPES.format(top=top, check=check))
        (tmp_path / "app.py").write_text(PROGRAM + ending)
        done = subprocess.run([sys.executable, "-B", "app.py"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return " ".join(done.stdout.split())

    first = "from shapes import *\nasyncio.run(main({'top': Refund, 'low': make(10), 'high': make(100)}))"
    again = "from shapes import *\n[Agent(output=make(each)) for each in {}]\nasyncio.run(main(None))"
    assert run(first) == "5 5 50 True"
    assert run(again.format([100, 10])) == "5 5 50 True"
    assert run(again.format([100, 10]), top=60, check="allowed and cents < limit + 1") == "50 5 50 True"
    assert run(again.format([10])) == "5 5 50 True"
    assert run("asyncio.run(main(None))") == "50 50 50 False"
