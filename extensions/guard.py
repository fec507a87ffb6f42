"""Checks on the text that goes into an agent, and on all that its model writes."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

from ..actors import Block, Call, Context, DefinitionError, Extension, File, InputContext, Message, Response

Verdict: TypeAlias = Block | str | None
Check: TypeAlias = Callable[[Any, str], Verdict | Awaitable[Verdict]]


class Guard(Extension):
    """Applies to every agent. A check is `check(ctx, text)`, and returns `Block(reason)`, other text, or None to pass.

    Args:
        input: Checks each input, and each text file in it, before it is stored. A `Block` raises `InputRefused`.
        output: Checks the model's answer, thinking and arguments before they are shown. The reason of a `Block`
            becomes the answer.
    """

    def __init__(self, name: str = "guard", *, input: Check | None = None, output: Check | None = None) -> None:
        given = [each for each in (input, output) if each is not None]
        if not given or not all(map(callable, given)):
            raise DefinitionError("A Guard takes one function as input=, output= or both, such as check(ctx, text).")
        self._input, self._output = input, output
        super().__init__(
            name,
            before_input={"input": self._check_input} if input else (),
            after_response={"output": self._check_output} if output else (),
            mandatory=True,
        )

    async def _check_input(self, ctx: InputContext, message: Message) -> Block | Message:
        try:
            text = await _passed(self._input, ctx, message.text)
            return replace(message, text=text, files=[await self._check_file(ctx, each) for each in message.files])
        except _Refused as refusal:
            return Block(str(refusal))

    async def _check_file(self, ctx: InputContext, file: File) -> File:
        if not (file.media_type.startswith("text/") or file.media_type.endswith(("json", "xml"))):
            return file
        text = file.data.decode(errors="replace")
        passed = await _passed(self._input, ctx, text)
        return file if passed == text else replace(file, data=passed.encode())

    async def _check_output(self, ctx: Context, response: Response) -> Response:
        try:
            text = await _passed(self._output, ctx, response.text)
            thinking = await _passed(self._output, ctx, response.thinking)
            calls = [await self._check_call(ctx, each) for each in response.calls]
        except _Refused as refusal:
            if ctx.summarizing:  # The reason must not stand in for the history.
                raise DefinitionError(f"The guard {self.name} refused the summary: {refusal}") from None
            return Response(str(refusal) or "The answer was withheld.")
        same_calls = calls == list(response.calls)
        return replace(response, text=text, thinking=thinking, calls=response.calls if same_calls else calls)

    async def _check_call(self, ctx: Context, call: Call) -> Call:
        arguments = call.arguments
        if isinstance(arguments, str):
            with suppress(ValueError):  # Written anew, so that no escape hides a character.
                arguments = json.loads(arguments)
        text = json.dumps(arguments, ensure_ascii=False) if arguments else ""
        passed = await _passed(self._output, ctx, text)
        return call if passed == text else replace(call, arguments=passed)


class _Refused(Exception):
    pass


async def _passed(check: Check | None, ctx: object, text: str) -> str:
    if check is None or not text:
        return text
    answer = check(ctx, text) if inspect.iscoroutinefunction(check) else await asyncio.to_thread(check, ctx, text)
    verdict = await answer if inspect.isawaitable(answer) else answer
    if isinstance(verdict, Block):
        raise _Refused(verdict.reason)
    if not isinstance(verdict, str | None):  # Neither True nor False says for sure which is meant.
        raise DefinitionError(f"A guard's check returns Block(reason), a string or None, not {verdict!r:.80}.")
    return text if verdict is None else verdict
