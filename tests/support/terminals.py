"""The command on a pseudo-terminal, and what a terminal would show of it."""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from functools import partial

import pexpect
import pyte

from support.paths import PYTHONPATH
from support.servers import TOKEN


class Terminal:
    def __init__(self, folder, *arguments):
        env = {**os.environ, "PYTHONPATH": PYTHONPATH, "TERM": "xterm", "REPERTORY_TOKEN": TOKEN}
        command = ["-m", "repertory.hosts.cli", *arguments]
        # Tests started with `&` in a script ignore SIGINT, and the child would inherit that.
        hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        self.child = pexpect.spawn(
            sys.executable, command, cwd=folder, env=env, dimensions=(60, 80), preexec_fn=hear_ctrl_c
        )
        self.screen = pyte.Screen(80, 60)
        self.screen.write_process_input = self.child.send
        self._stream = pyte.ByteStream(self.screen)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display if line.strip())

    def _read(self):
        self._stream.feed(self.child.read_nonblocking(65536, timeout=60))

    async def shows(self, text):
        with suppress(pexpect.TIMEOUT, pexpect.EOF):
            while text not in self.text:
                await asyncio.to_thread(self._read)
        assert text in self.text, self.text

    async def ends(self):
        with suppress(pexpect.EOF):
            while True:
                await asyncio.to_thread(self._read)
        return self.child.wait()
