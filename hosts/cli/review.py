"""How a chat asks about a call that waits for approval, and passes the answer on."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Final

from ...actors import Conversation, ConversationLike, HarnessLike, InvalidInput, ToolError
from ...extensions.approvals import Approval, Approvals, Receipt
from .approve import outcome
from .project import EDITS, EDITS_ALLOWED, Project
from .terminal import QUIET, spelled_out, styled
from .transcript import call_text

_DIFF_COLORS: Final = {"+": "green", "-": "red", "@": "cyan"}


class Review:
    """Shows one call at a time. Only the one that was shown can be answered."""

    help = ""

    def __init__(self, host: HarnessLike, chat: ConversationLike, print_line: Callable[[str], None]) -> None:
        self._host, self._chat, self._print = host, chat, print_line
        self.asked: Approval | None = None
        self._question: list[str] = []

    @property
    def answers(self) -> str:
        return "/allow or /deny"

    async def begin(self) -> None:
        """The chat starts."""

    async def end(self) -> None:
        """The person has left it."""

    async def ask(self, waiting: Sequence[Approval]) -> None:
        if self.asked not in waiting[:1]:
            self.asked = None
            for oldest in waiting[:1]:
                if oldest.conversation_id != self._chat.id:  # The transcript does not have its call.
                    self._print(styled("A subagent asks:", "magenta"))
                self._show(await self._describe(oldest))
                self.asked = oldest

    async def obey(self, command: str, reason: str) -> bool:
        """False if the command is none of this review's."""
        if command == "/deny":
            await self._tell(Approvals.deny, self._waiting(), reason)
        elif command == "/allow":
            await self._tell(Approvals.allow, await self._as_shown(), reason)
        return command in ("/allow", "/deny")

    def _waiting(self) -> Approval:
        if self.asked is None:
            raise InvalidInput("Nothing waits for approval.")
        return self.asked

    async def _as_shown(self) -> Approval:
        approval, shown = self._waiting(), self._question
        if (now := await self._describe(approval)) != shown:
            self._show(now)
            raise InvalidInput("The file has changed since you were asked. This is what the call would do now.")
        return approval

    async def _tell(self, decide: Callable[..., Awaitable[Receipt]], approval: Approval, reason: str) -> None:
        receipt = await decide(self._host, approval, reason=reason)
        if receipt.status != "accepted":  # Otherwise the transcript says it.
            self._print(styled(outcome(receipt), QUIET))

    def _show(self, question: list[str]) -> None:
        self._question = question
        self._print("\n".join(question))

    async def _describe(self, approval: Approval) -> list[str]:
        return [
            *_warning(approval),
            styled(f"? Allow {call_text(approval.tool, approval.arguments)}", "yellow", bold=True),
        ]


class CodeReview(Review):
    """Shows an edit as the diff that it would make."""

    help = """
/always        Allow this edit, and the others until you leave
/ask           Ask about each edit again"""

    def __init__(
        self, project: Project, host: HarnessLike, chat: ConversationLike, print_line: Callable[[str], None]
    ) -> None:
        super().__init__(host, chat, print_line)
        self._project = project

    @property
    def answers(self) -> str:
        return "/allow, /always or /deny" if self.asked and self.asked.tool in EDITS else super().answers

    async def begin(self) -> None:
        for text, is_warning in await self._project.notices(self._chat):
            self._print(styled(text, "yellow" if is_warning else QUIET))

    async def end(self) -> None:
        await self._allow_edits(False)

    async def obey(self, command: str, reason: str) -> bool:
        if command == "/ask":
            await self._allow_edits(False)
            self._print(styled("Each edit is asked for.", QUIET))
        elif command == "/always":
            if self._waiting().tool not in EDITS:
                raise InvalidInput("/always is for edits. With no sandbox, each command needs an /allow.")
            approval = await self._as_shown()
            await self._allow_edits(True)
            self._print(styled("Edits are allowed until you leave, or type /ask.", QUIET))
            await self._tell(Approvals.allow, approval, reason)
        return command in ("/ask", "/always") or await super().obey(command, reason)

    async def _allow_edits(self, allowed: bool) -> None:
        assert isinstance(self._chat, Conversation)
        await self._chat.commit(lambda tx: tx.set_document(EDITS_ALLOWED, allowed))

    async def _describe(self, approval: Approval) -> list[str]:
        if approval.tool not in EDITS:
            return await super()._describe(approval)
        try:
            diff = await self._project.diff((await self._chat.agent()).directory, approval.tool, approval.arguments)
        except ToolError as error:
            return [*await super()._describe(approval), styled(spelled_out(f"It would fail now: {error}"), "red")]
        # Only tabs stay invisible, so that no line can pass for another.
        lines = ["\t".join(map(spelled_out, line.split("\t"))) for line in diff.removesuffix("\n").split("\n")]
        return [
            *(styled(line, bold=True) for line in lines[:2]),
            *(styled(line, _DIFF_COLORS.get(line[:1])) for line in lines[2:]),
            *_warning(approval),
            styled(f"? Allow this {approval.tool}", "yellow", bold=True),
        ]


def _warning(approval: Approval) -> list[str]:
    return [styled(spelled_out(approval.warning), "red")] if approval.warning else []
