"""The commands that talk to an agent."""

import sys
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Final

import typer

from ...actors import Agent, Answer, ConversationLike, Harness, HarnessLike, InvalidInput, StorageLocked
from ...actors.hosting import ROOT, require_provider
from ...extensions.providers import provider_for
from ..wire import PORT
from .project import Project
from .prompts import NeedsApproval, answer_to, until_idle, why_unanswered
from .sources import connected, harness_in, is_url
from .terminal import AsJson, Result, complain, execute, explained, harmless, print_json

STORE: Final = "repertory.db"

Model = Annotated[str | None, typer.Option("--model", "-m", help="PRESET/MODEL, as in ollama/qwen3.")]
BaseUrl = Annotated[str | None, typer.Option(help="The model's server, if not the preset's own.")]
Instructions = Annotated[str | None, typer.Option(help="The system prompt.")]
Store = Annotated[str | None, typer.Option(help="Where conversations are kept, with no app.", show_default=STORE)]


def register(app: typer.Typer) -> None:
    app.command("run")(run_command)
    app.command("chat")(chat_command)
    app.command("attach")(attach_command)


@dataclass(frozen=True, slots=True)
class _Choice:
    app: str | None
    model: str | None = None
    base_url: str | None = None
    instructions: str | None = None
    store: str | None = None
    project: Project | None = None

    @asynccontextmanager
    async def open(self, name: str | None) -> AsyncIterator[tuple[HarnessLike, ConversationLike]]:
        if self.app is not None and (self.base_url or self.store):
            raise InvalidInput(f"{self.app} has its own providers and store. Drop --base-url and --store.")
        is_served = is_url(self.app or "")
        async with connected(self.app) if self.app and is_served else await self._harness(name) as host:
            if isinstance(host, Harness):
                require_provider(host, self.model)
            # A server refuses a wrong model here, before it has created anything.
            first = Agent(model=self.model) if is_served and self.model else None
            if self.project:  # It is stored, so that unfinished work never goes on in another directory.
                first = Agent(directory=str(self.project.directory))
            chat = await host.conversation(name, agent=first)
            agent, wanted = await chat.agent(), {"model": self.model, "instructions": self.instructions}
            if changes := {key: value for key, value in wanted.items() if value not in (None, getattr(agent, key))}:
                await chat.configure(**changes)
            yield host, chat

    async def _harness(self, name: str | None) -> Harness[Any]:
        if self.app is not None:
            return harness_in(self.app)
        if self.model is None:
            raise InvalidInput("Name a model, as in --model ollama/qwen3, or an app, as in app:harness.")
        providers = {self.model.partition("/")[0]: provider_for(self.model, self.base_url)}
        if self.project:
            return await self.project.harness(providers, self.model)
        return Harness(self.store or (STORE if name else "memory:"), providers=providers, agent=Agent(model=self.model))


def run_command(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="[APP] PROMPT", help="APP is app:harness or a server's URL. The prompt - is standard input."
        ),
    ],
    model: Model = None,
    base_url: BaseUrl = None,
    instructions: Instructions = None,
    conversation: Annotated[
        str | None, typer.Option("--conversation", "-c", help="Continue or create this one.", show_default="a new one")
    ] = None,
    store: Store = None,
    request_id: Annotated[str | None, typer.Option(help="Run again, it waits for the same answer.")] = None,
    as_json: AsJson = False,
) -> None:
    """Send one prompt, and print the answer. Exits with 1 if there is none, and with 3 if it waits for approval."""
    live = sys.stdout.isatty() and not as_json

    async def work() -> tuple[ConversationLike, Answer]:
        *app, prompt = words
        if len(app) > 1 or (app and ":" not in app[0] and not app[0].endswith(".py")):
            raise InvalidInput('Put the prompt in quotes, as in: repertory run app:harness "Rain in Lisbon?"')
        if not app and model is None:
            raise InvalidInput('Write run --model ollama/qwen3 "PROMPT", or run app:harness "PROMPT".')
        if request_id is not None and conversation is None:
            raise InvalidInput("A request id counts within one conversation. Name that with --conversation.")
        prompt = _standard_input() if prompt == "-" else prompt
        if not prompt.strip():
            raise InvalidInput("The prompt is blank. Say what the agent is to do.")
        async with _Choice(app[0] if app else None, model, base_url, instructions, store).open(conversation) as opened:
            return opened[1], await answer_to(*opened, prompt, request_id=request_id, live=live)

    chat, answer = _execute(work())
    if as_json:
        result = {"status": answer.status, "text": answer.text, "reason": answer.reason, "detail": answer.detail}
        print_json({**result, "conversation_id": chat.id, "submission_id": answer.submission_id})
    elif answer.status != "done":
        complain(why_unanswered(answer))
    elif not live:
        typer.echo(harmless(answer.text))
    raise typer.Exit(0 if answer.status == "done" else 1)


def chat_command(
    app: Annotated[str | None, typer.Argument(help="A harness, as app:harness. Or give --model.")] = None,
    model: Model = None,
    base_url: BaseUrl = None,
    instructions: Instructions = None,
    conversation: Annotated[str, typer.Option("--conversation", "-c", help="Its name.")] = ROOT,
    store: Store = None,
    code: Annotated[bool, typer.Option("--code", help="A coding agent for the present directory.")] = False,
    no_sandbox: Annotated[
        bool, typer.Option("--no-sandbox", help="With --code: ask before each command, and run it with your rights.")
    ] = False,
    network: Annotated[bool, typer.Option("--network", help="With --code: give the sandbox the network.")] = False,
    readable: Annotated[
        list[Path] | None, typer.Option(exists=True, help="With --code: one more path that commands may read.")
    ] = None,
) -> None:
    """Talk to an agent. Type to steer it; Esc or Ctrl-C aborts. Started again, it picks up where it was."""
    with explained():
        if code and (app or not model):
            raise InvalidInput("--code takes a model and no app, as in: repertory chat --code --model ollama/qwen3")
        if not code and (no_sandbox or network or readable):
            raise InvalidInput("--no-sandbox, --network and --readable are for the coding agent. Add --code.")
        project = Project(store, sandbox=not no_sandbox, network=network, readable=readable or ()) if code else None
    _converse(_Choice(app, model, base_url, instructions, store, project), conversation)


def attach_command(
    conversation: Annotated[str, typer.Argument(help="A name or an id. A new name creates one.")] = ROOT,
    url: Annotated[str, typer.Option(envvar="REPERTORY_URL", help="The server.")] = f"http://127.0.0.1:{PORT}",
) -> None:
    """Watch and steer a conversation on a server, as in `chat`. The token is REPERTORY_TOKEN."""
    if is_url(conversation) or not is_url(url):
        complain(f"Write it as: repertory attach CONVERSATION --url http://127.0.0.1:{PORT}")
        raise typer.Exit(2)
    _converse(_Choice(url), conversation)


def _converse(choice: _Choice, name: str) -> None:
    async def work() -> int:
        typed = sys.stdin.isatty()
        prompts = [] if typed else [line.strip() for line in _standard_input().split("\n") if line.strip()]
        if typed and not sys.stdout.isatty():
            raise InvalidInput("A chat draws on the terminal. For its transcript in a file, use `repertory show`.")
        async with choice.open(name) as (host, chat):
            if typed:
                from .screen import Screen

                await Screen(host, chat, choice.project).run()
                return 0
            for notice, _ in await choice.project.notices(chat) if choice.project else ():
                complain(notice)
            await until_idle(host, chat)
            for prompt in prompts:
                if (answer := await answer_to(host, chat, prompt, live=True)).status != "done":
                    complain(why_unanswered(answer))
                    return 1
            return 0

    raise typer.Exit(_execute(work()))


def _execute(work: Coroutine[Any, Any, Result]) -> Result:
    async def with_advice() -> Result:
        try:
            return await work
        except StorageLocked:
            raise InvalidInput(
                "Another process has this store open, and a store has one writer. If it is a server, give its URL in "
                "place of the app, or use `repertory attach`. Otherwise end it, or use another store."
            ) from None

    try:
        return execute(with_advice())
    except NeedsApproval as held:
        complain(str(held))
        raise typer.Exit(3) from None


def _standard_input() -> str:
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInput(f"Standard input is not UTF-8 ({error.reason} at byte {error.start}). Convert it.") from None
    if "\0" in text:
        raise InvalidInput("Standard input holds NUL bytes, so it is not UTF-8 text. Convert it.")
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()
