"""A conversation in a terminal. Finished lines scroll by as ordinary output; below them is what still changes."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Final

from prompt_toolkit.application import Application
from prompt_toolkit.filters import Condition
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import ConditionalContainer, FormattedTextControl, HSplit, Layout, Window
from prompt_toolkit.widgets import TextArea

from ...actors import ConversationLike, Harness, HarnessLike, InvalidInput, Json, RepertoryError, SubmissionLike
from ...extensions.approvals import Approvals
from ..client import Client
from .look import tree_lines
from .markdown import MarkdownFollower
from .project import Project
from .prompts import awaits_approval, why_unanswered
from .review import CodeReview, Review
from .terminal import QUIET, one_line, styled

HELP: Final = """\
Enter          Send. While the agent works, the message steers it.
Alt-Enter      A new line
Esc, Ctrl-C    Abort the run
Ctrl-D, /quit  Leave. Unfinished work is kept.
/later TEXT    Send once the present run has answered
/allow         Let the call that waits run
/deny [WHY]    Block it
/retry         Ask again after a failure
/compact [HOW] Summarize the older messages
/reset [TEXT]  Start a new context
/tree          Draw the live tasks
//TEXT         Send a message that starts with a slash"""


class Screen(logging.Handler):
    """It also takes the log meanwhile, whose lines would otherwise tear the prompt."""

    def __init__(self, host: HarnessLike, chat: ConversationLike, project: Project | None = None) -> None:
        super().__init__(logging.WARNING)
        self._host, self._chat = host, chat
        self._loop = asyncio.get_running_loop()
        self._follower = MarkdownFollower(chat, self._print)
        self._view: Json = None
        self._review = CodeReview(project, host, chat, self._print) if project else Review(host, chat, self._print)
        self._in_order = asyncio.Lock()
        self._actions: set[asyncio.Task[None]] = set()
        self._input = TextArea(prompt="> ", dont_extend_height=True)
        unfinished = Window(FormattedTextControl(self._unfinished), wrap_lines=True, dont_extend_height=True)
        status = Window(FormattedTextControl(self._status), wrap_lines=True, dont_extend_height=True)
        if_any = ConditionalContainer(unfinished, Condition(lambda: bool(self._unfinished())))
        self._app: Application[None] = Application(
            Layout(HSplit([if_any, status, self._input]), self._input),
            key_bindings=self._keys(),
            erase_when_done=True,
            min_redraw_interval=0.02,
            refresh_interval=0.5 if isinstance(host, Client) else None,  # No frame tells that the server has gone.
        )
        self._app.ttimeoutlen = self._app.timeoutlen = 0.1  # How long Esc may yet turn out to start another key.

    async def run(self) -> None:
        self._view = await self._chat.view()
        title = f"{self._chat.name or self._chat.id} · {self._view['agent'].get('model', 'no model')}"
        self._print(styled(f"{one_line(title)} · /help lists keys and commands", QUIET))
        await self._review.begin()
        if self._view["earlier"]:
            self._print(styled("`repertory show` has the earlier entries.", QUIET))
        await self._follower.show(self._view)

        def start() -> None:
            for watch in (self._follow_conversation(), self._follow_approvals()):
                self._app.create_background_task(self._essential(watch))

        logging.getLogger("repertory").addHandler(self)
        try:
            await self._app.run_async(pre_run=start)
            async with self._in_order:  # What was typed just before leaving is still sent.
                await self._review.end()
        finally:
            logging.getLogger("repertory").removeHandler(self)
            for action in self._actions:
                action.cancel()
        if self._is_busy():
            fate = "resumes at the next start" if isinstance(self._host, Harness) else "goes on at the server"
            self._print(styled(f"The run {fate}.", QUIET))

    def emit(self, record: logging.LogRecord) -> None:
        self._loop.call_soon_threadsafe(self._print, styled(one_line(record.getMessage()), "red"))

    def _print(self, line: str) -> None:
        if self._app.is_running:
            self._app.renderer.erase()
        self._app.output.write_raw(line + "\n")
        self._app.output.flush()
        self._app.invalidate()

    def _is_busy(self) -> bool:
        return self._view["conversation"]["run_id"] is not None

    def _unfinished(self) -> str:
        """The end of it, since a long block of Markdown must not push the prompt off the screen."""
        return "\n".join(self._follower.unfinished[-800:].rstrip("\n").split("\n")[-10:]).expandtabs()

    def _status(self) -> StyleAndTextTuples:
        view, quiet = self._view, "ansibrightblack"
        lines = [(quiet, "")]
        for call in view["tools"][:5]:
            doing = "waiting" if call["status"] == "sleeping" else call["output"].rstrip().rpartition("\n")[2]
            lines.append((quiet, one_line(f"{call['name']}… {doing}", 120)))
        lines += [(quiet, one_line(f"queued: {each['text']}", 120)) for each in view["inbox"][:5]]
        if isinstance(self._host, Client) and self._host.is_reconnecting:
            lines.append(("ansiyellow", "The server is away. Reconnecting…"))
        elif asked := self._review.asked:
            lines.append(("ansiyellow bold", f"{one_line(asked.tool)} waits for you: {self._review.answers}"))
        elif self._is_busy():
            thinking = view["streaming"] and view["streaming"]["thinking"] and not view["streaming"]["text"]
            lines.append((quiet, f"{'thinking' if thinking else 'working'}… type to steer, Esc to abort"))
        return [(style, "\n" * bool(number) + text) for number, (style, text) in enumerate(lines)]

    def _keys(self) -> KeyBindings:
        keys, typed = KeyBindings(), self._input.buffer

        @keys.add("enter")
        def send(event: KeyPressEvent) -> None:
            text = typed.text.strip()
            typed.reset(append_to_history=True)
            if text in ("/quit", "/exit"):
                self._leave()
            elif text:
                self._act(self._enter(text), give_back=text)

        @keys.add("escape", "enter")
        def new_line(event: KeyPressEvent) -> None:
            typed.insert_text("\n")

        @keys.add("escape")
        def abort(event: KeyPressEvent) -> None:
            if self._is_busy():
                self._act(self._abort())

        @keys.add("c-c")
        def interrupt(event: KeyPressEvent) -> None:
            if self._is_busy():
                self._act(self._abort())
            elif typed.text:
                typed.reset()
            else:
                self._leave()

        @keys.add("c-d", filter=Condition(lambda: not typed.text))
        def leave(event: KeyPressEvent) -> None:
            self._leave()

        return keys

    def _leave(self, error: Exception | None = None) -> None:
        if not self._app.is_done:
            self._app.exit(exception=error) if error else self._app.exit()

    async def _essential(self, watch: Coroutine[Any, Any, None]) -> None:
        try:
            await watch
        except Exception as error:
            self._leave(error)

    def _act(self, action: Coroutine[Any, Any, None], give_back: str = "") -> None:
        async def in_turn() -> None:
            async with self._in_order:
                try:
                    await action
                except RepertoryError as error:
                    self._print(styled(one_line(str(error)), "red"))
                    if not self._input.text:
                        self._input.buffer.insert_text(give_back)

        self._keep(in_turn())

    def _keep(self, work: Coroutine[Any, Any, None]) -> None:
        self._actions.add(task := asyncio.create_task(work))
        task.add_done_callback(self._actions.discard)

    async def _follow_conversation(self) -> None:
        async with self._chat.watch() as frames:
            async for frame in frames:
                self._view = frame.view
                await self._follower.show(frame.view)
                self._app.invalidate()

    async def _follow_approvals(self) -> None:
        known: list[str] = []
        async with self._chat.watch_tasks() as frames:
            async for frame in frames:
                if known != (known := awaits_approval(frame.view)):
                    await self._review.ask(await Approvals.pending(self._host, self._chat.id))
                    self._app.invalidate()

    async def _abort(self) -> None:
        withdrawn = [each["text"] for each in self._view["inbox"] if each["lane"] != "write"]
        silent = self._view["streaming"] is None  # Otherwise the answer's own entry says so.
        await self._chat.abort(wait=False)
        if silent:
            self._print(styled("[aborted]", QUIET))
        for text in withdrawn:
            self._print(styled(f"[not sent] {text}", QUIET))

    async def _enter(self, text: str) -> None:
        chat, (command, *more) = self._chat, text.split(maxsplit=1)
        rest = "".join(more)
        match command:
            case _ if not command.startswith("/") or "/" in command[1:]:
                message = text[1:] if text.startswith("//") else text
                self._keep(self._explain_silence(await chat.submit(message, when_busy="steer")))
            case "/later":
                self._keep(self._explain_silence(await chat.submit(rest)))
            case "/retry":
                self._keep(self._explain_silence(await chat.retry()))
            case "/compact":
                task = await chat.compact(rest or None)
                self._keep(self._explain_compaction(task.id))
            case "/reset":
                await chat.reset(rest)
            case "/tree":
                self._print("\n".join(await tree_lines(self._host, await self._host.inspect(chat.id))))
            case "/help":
                self._print(styled(HELP + self._review.help, QUIET))
            case _ if not await self._review.obey(command, rest):
                raise InvalidInput(f"There is no command {command}. /help lists them; /{command} sends it as text.")

    async def _explain_silence(self, submission: SubmissionLike) -> None:
        """Some ends leave no entry."""
        try:
            answer = await submission.wait()
        except RepertoryError as error:
            self._print(styled(one_line(str(error)), "red"))
            return
        if answer.reason == "model_error":
            self._print(styled("/retry asks again.", QUIET))
        elif answer.reason not in (None, "aborted", "reset"):
            self._print(styled(one_line(why_unanswered(answer)), "red"))

    async def _explain_compaction(self, task_id: str) -> None:
        with suppress(RepertoryError):
            ended = await (await self._host.task(task_id)).wait()
            if ended.result is None:
                self._print(styled(one_line(ended.error or "There is nothing old enough to summarize."), QUIET))
