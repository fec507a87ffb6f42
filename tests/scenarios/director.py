"""Takes a scenario's steps on the public API, and makes its record."""

import asyncio
import os
import signal
from contextlib import suppress

from notation import entry_row

from repertory.actors import ConversationBusy, InboxStalled, RequestConflict

STEP_SECONDS = 60


class Director:
    def __init__(self, stage):
        self.stage, self.harness, self.journal = stage, stage.harness, stage.journal
        self.next_step, self.idle = self.journal.next_step, stage.idle

    async def play(self, steps):
        """Goes on from the last crash. Returns the record, unless another crash comes first."""
        async with self.harness:
            self.journal.write("conversation", "main", (await self.harness.conversation("main")).id)
            for step in steps[self.next_step :]:
                self.next_step += 1
                try:
                    async with asyncio.timeout(STEP_SECONDS):
                        await self.take(*step)
                except TimeoutError:
                    live = await self.harness.inspect()
                    raise TimeoutError(f"Step {self.next_step}, {step}, did not end. Live tasks:\n{live}") from None
            return await self.record()

    async def take(self, op, *given):
        options = given[-1] if given and isinstance(given[-1], dict) else {}
        argument = given[0] if given and given[0] is not options else None
        if (method := getattr(self, f"step_{op}", None)) is None:
            raise ValueError(f"Step {self.next_step}: the scenario language has no {op!r}.")
        await method(await self.chat(options.get("in", "main")), argument, options)

    async def step_submit(self, chat, text, options):
        busy = options.get("when_busy", "follow_up")
        await self.admit(
            options.get("as", text), chat.submit(text, request_id=options.get("request_id"), when_busy=busy)
        )

    async def step_note(self, chat, text, options):
        await self.admit(options.get("as", text), chat.write(text, request_id=options.get("request_id")))

    async def step_wait(self, chat, label, options):
        handle = await self.handle(label)
        while handle is not None:
            with suppress(InboxStalled):  # Work that is under way may still set the inbox going.
                await handle.wait()
                return
            await self.idle.wait()

    async def step_look(self, chat, label, options):
        self.journal.write("look", label, *await self.outcome(label))

    async def step_withdraw(self, chat, label, options):
        if (submission := await self.handle(label)) is not None:
            await submission.withdraw()

    async def step_idle(self, chat, _, options):
        await chat.idle()

    async def step_rows(self, chat, count, options):
        while len(await rows_of(chat)) < count:
            await self.idle.wait()

    async def step_abort(self, chat, _, options):
        await chat.abort()

    async def step_reset(self, chat, text, options):
        await chat.reset(text or "")

    async def step_compact(self, chat, label, options):
        self.journal.write("label", label, "compaction", (await chat.compact("@summarize")).id)

    async def step_configure(self, chat, names, options):
        await chat.configure(tools=names)

    async def step_fork(self, chat, name, options):
        fork = await chat.fork(name, at=(await rows_of(chat))[options["at"]])
        self.journal.write("conversation", name, fork.id)

    async def step_add(self, chat, text, options):
        await chat.commit(lambda tx: tx.document(self.stage.documents[options["doc"]]).append(text))

    async def step_start(self, chat, name, options):
        self.journal.write("label", name, "task", (await chat.start(name)).id)

    async def step_cancel(self, chat, label, options):
        await (await self.handle(label)).abort()

    async def step_install(self, chat, name, options):
        self.stage.install(name)

    async def step_open(self, chat, gate, options):
        self.stage.gates[gate].opened.set()

    async def step_reach(self, chat, gate, options):
        await self.stage.gates[gate].reached.wait()
        await self.idle.wait_last()

    async def step_crash(self, chat, _, changes):
        self.journal.write("crash", self.next_step, changes)
        os.kill(os.getpid(), signal.SIGKILL)

    async def admit(self, label, admission):
        try:
            submission = await admission
        except (ConversationBusy, RequestConflict) as refusal:
            target = ["fixed", ["busy" if isinstance(refusal, ConversationBusy) else "conflict"]]
        else:
            target = ["submission", submission.id]
            earlier = next((each for each, known in self.journal.labels.items() if known == target), label)
            if earlier != label:
                target = ["fixed", ["same", earlier]]
        self.journal.write("label", label, *target)

    async def until(self, condition):
        while not condition():
            await self.idle.wait()

    async def chat(self, name):
        await self.until(lambda: name in self.journal.conversations)
        return await self.harness.conversation(self.journal.conversations[name], create=False)

    async def handle(self, label):
        """The submission or task behind a label, which running code may be about to give. None if it was refused."""
        await self.until(lambda: label in self.journal.labels)
        kind, target = self.journal.labels[label]
        if kind == "fixed":
            return await self.handle(target[1]) if target[0] == "same" else None
        return await (self.harness.submission if kind == "submission" else self.harness.task)(target)

    async def outcome(self, label):
        handle = await self.handle(label)
        kind, target = self.journal.labels[label]
        if kind == "fixed":
            return target
        state = await handle.info()
        if kind != "submission":
            if state.status != "terminal":
                return ["blocked" if state.blocked and state.status == "pending" else "live"]
            return [state.outcome, *(state.result if kind == "task" and state.outcome == "completed" else ())]
        if state.status == "unanswered":
            return ["unanswered", state.reason]
        if state.entry_id is None:
            return [state.status]
        chat = await self.harness.conversation(handle.conversation_id, create=False)
        return ["done", [each.id for each in await rows_of(chat)].index(state.entry_id)]

    async def record(self):
        journal = self.journal
        chats = {name: await self.chat(name) for name in list(journal.conversations)}
        sections = {
            "transcripts": {name: [entry_row(each) for each in await rows_of(chat)] for name, chat in chats.items()},
            "outcomes": {label: await self.outcome(label) for label in list(journal.labels)},
            "looks": list(journal.looks),
            "starts": dict(sorted(journal.starts.items())),
            "aborts": list(journal.aborts),
            "docs": {
                f"{name}.{document.name}": await chat.document(document)
                for name, chat in chats.items()
                for document in self.stage.documents.values()
            },
            "saw": dict(sorted(journal.saw.items())),
        }
        return {name: section for name, section in sections.items() if section}


async def rows_of(chat):
    return [entry async for entry in chat.entries() if entry.kind != "system"]
