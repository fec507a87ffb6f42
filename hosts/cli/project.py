"""The agent of `repertory chat --code`: its prompt, its store, where its commands run and what it must ask for."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any, Final

from ...actors import (
    Agent,
    Block,
    Call,
    Context,
    ConversationLike,
    Document,
    Environment,
    Extension,
    Harness,
    InvalidInput,
    Json,
    Provider,
    RepertoryError,
    ToolContext,
    ToolError,
)
from ...extensions import Approvals, Coding, LocalEnvironment, Sandbox, Subagents
from ...extensions.coding.paging import take

EDITS: Final = ("write", "edit")
EDITS_ALLOWED: Final = Document("code.edits_allowed", bool)
"""Whether the person has said `/always`. It is stored, so that a crash changes nothing about a chat."""

# A project's tests often need one of these. They hold programs, where the rest of a home folder holds secrets.
_TOOLCHAINS: Final = ("~/.pyenv", "~/.local/share/uv/python", "~/.nvm/versions", "~/.cargo/bin", "~/.rustup")
_GUIDE_BYTES: Final = 64 * 1024

_ROLE: Final = """\
You are a careful programmer, working in {directory} for a person at a terminal. Read a file before you change it.
Change files with `edit` and `write` and not with commands, since the person reviews those as diffs. Run the code to
check your change. Answer briefly, in Markdown."""
_IN_SANDBOX: Final = """\
Commands run in a sandbox, {network} network. They can change only the working directory, and not its .git. The home
folder is hidden, and /tmp is emptied after each command. If a task needs more, say so."""


class Project:
    """The process's working directory."""

    def __init__(self, store: str | None, *, sandbox: bool, network: bool, readable: Sequence[Path]) -> None:
        self.directory = Path.cwd()
        if Path.home().resolve().is_relative_to(self.directory):
            raise InvalidInput(f"In {self.directory}, the agent would have your whole home folder. Go to a project's.")
        self._store = store or self._default_store()
        if _lies_in(self._store, self.directory):
            raise InvalidInput(f"The agent could change or delete {self._store}. Give a --store outside the project.")
        self._network, self._readable = network, readable
        self._why_no_sandbox = None if sandbox else "you gave --no-sandbox."
        self._coding = Coding()

    async def harness(self, providers: Mapping[str, Provider], model: str) -> Harness[Any]:
        if self._why_no_sandbox is None:
            try:
                await self._sandbox(self.directory).check()
            except RepertoryError as error:
                self._why_no_sandbox = str(error)
        rules = Extension("code", sections={"role": self._role, "guide": _guide}, before_tool=self._refuse_misfit)
        helpers = Subagents(max_depth=1, background=False)
        return Harness(
            self._store,
            providers=providers,
            extensions=[self._coding, helpers, rules, Approvals([*EDITS, "bash"], when=self._must_ask)],
            agent=Agent(model=model),
            environment=self._environment,
        )

    async def notices(self, chat: ConversationLike) -> list[tuple[str, bool]]:
        """What the person is told at the start, and whether each is a warning."""
        told = [(f"Working in {(await chat.agent()).directory}. The chat is kept in {self._store}.", False)]
        if self._why_no_sandbox:
            told.append((f"No sandbox: {self._why_no_sandbox} Each command is asked for, and has your rights.", True))
        else:
            told.append((f"Commands run unasked, in a sandbox {self._with_or_without} network.", False))
        if await chat.document(EDITS_ALLOWED):
            told.append(("Edits are still allowed without asking. /ask ends that.", True))
        return told

    async def diff(self, directory: str | None, tool: str, arguments: Mapping[str, Json]) -> str:
        return await self._coding.preview(self._environment(directory), tool, arguments)

    @property
    def _with_or_without(self) -> str:
        return "with the" if self._network else "with no"

    def _default_store(self) -> str:
        folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "repertory")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return str(folder / f"code-{hashlib.sha256(os.fsencode(self.directory)).hexdigest()[:16]}.db")

    def _sandbox(self, directory: str | Path | None) -> Sandbox:
        active = filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX")))
        return Sandbox(directory, network=self._network, readable=[*_TOOLCHAINS, *active, *self._readable])

    def _environment(self, directory: str | None) -> Environment:
        return LocalEnvironment(directory) if self._why_no_sandbox else self._sandbox(directory)

    def _role(self, ctx: Context) -> str:
        limits = "" if self._why_no_sandbox else _IN_SANDBOX.format(network=self._with_or_without)
        return f"{_ROLE.format(directory=ctx.agent.directory)}\n{limits}".strip()

    async def _refuse_misfit(self, ctx: ToolContext, call: Call) -> Block | None:
        """Nobody is asked about an edit that cannot be made."""
        assert not isinstance(call.arguments, str)
        if call.name in EDITS:
            try:
                await self.diff(ctx.agent.directory, call.name, call.arguments)
            except ToolError as error:
                return Block(str(error))
        return None

    async def _must_ask(self, ctx: ToolContext, call: Call) -> bool:
        assert not isinstance(call.arguments, str)
        if call.name not in EDITS:
            return self._why_no_sandbox is not None
        # Git runs what is in .git, so an edit there is as good as a command.
        path = await LocalEnvironment(ctx.agent.directory).resolve(call.arguments["path"])
        persons_chat = await ctx.find((await ctx.chat.info()).parent_id or ctx.conversation_id)
        return ".git" in Path(path.lower()).parts or not await persons_chat.document(EDITS_ALLOWED)


def _lies_in(store: str, directory: Path) -> bool:
    scheme, _, rest = store.partition(":")
    path = Path(rest if scheme.lower() == "jsonl" else store).expanduser().resolve()
    return path.is_relative_to(directory) and scheme.lower() not in ("memory", "postgres", "postgresql")


async def _guide(ctx: Context) -> str | None:
    files = LocalEnvironment(ctx.agent.directory)
    try:
        if not Path(path := await files.resolve("AGENTS.md")).is_relative_to(await files.resolve(".")):
            return "AGENTS.md is a link that leads out of the working directory, so it was not read."
        async with aclosing(files.read(path)) as chunks:
            content = await take(chunks, _GUIDE_BYTES + 1)
    except FileNotFoundError:
        return None
    except OSError as error:
        return f"AGENTS.md could not be read: {error.strerror}."
    rest = "\n[AGENTS.md goes on. Read the rest yourself.]" * (len(content) > _GUIDE_BYTES)
    return f"The project's AGENTS.md says:\n\n{content[:_GUIDE_BYTES].decode('utf-8-sig', 'replace')}{rest}"
