"""Plays a scenario with real kills, and prints its record as one line of JSON. README.md has the language."""

import argparse
import asyncio
import json
import multiprocessing
import signal
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

from director import Director
from idle import Idle
from journal import Journal
from stage import Stage

AT_ONCE = 8

# Each life is a fork of this process, which has paid for the imports and never opens a store.
Process = multiprocessing.get_context("fork").Process


class Performance:
    def __init__(self, file, store, folder):
        self.file, self.folder = file, folder
        self.scenario = json.loads(file.read_bytes())
        self.scenario.pop("expect", None)
        self.store = {"sqlite": folder / "store.db", "jsonl": f"jsonl:{folder / 'store'}"}.get(store, store)
        self.crashes_left = sum(step[0] == "crash" for step in self.scenario["steps"])
        self.record = None

    def begin_life(self):
        self.process = Process(target=self._live, daemon=True)
        self.process.start()

    def end_life(self):
        """Returns whether the scenario goes on in another."""
        self.process.join()
        if self.process.exitcode == -signal.SIGKILL and self.crashes_left:
            self.crashes_left -= 1
            return True
        if self.process.exitcode:
            sys.exit(f"{self.file}: its process ended with the status {self.process.exitcode}.")
        self.record = (self.folder / "record").read_text()
        return False

    def _live(self):
        stage = Stage(self.scenario, self.store, Journal(self.folder / "journal"), idle := Idle())
        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(idle)) as runner:
            record = runner.run(Director(stage).play(self.scenario["steps"]))
        (self.folder / "record").write_text(json.dumps(record))


def play_all(performances):
    """Several at once, since they mostly wait."""
    waiting, playing = performances[::-1], {}
    try:
        while waiting or playing:
            while waiting and len(playing) < AT_ONCE:
                (performance := waiting.pop()).begin_life()
                playing[performance.process.sentinel] = performance
            for sentinel in wait(playing):
                if (performance := playing.pop(sentinel)).end_life():
                    waiting.append(performance)
    finally:
        for performance in playing.values():
            performance.process.kill()
            performance.process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", metavar="FILE", type=Path, nargs="+", help="With several, one line for each.")
    parser.add_argument(
        "--store",
        action="append",
        help='"sqlite" (the default) or "jsonl" for a temporary store, or the address of an empty one for each FILE.',
    )
    arguments = parser.parse_args()
    stores = arguments.store or ["sqlite"]
    if stores in (["sqlite"], ["jsonl"]):
        stores *= len(arguments.files)
    if len(stores) != len(arguments.files):
        parser.error("Give one --store for each FILE.")
    if any(store.startswith("postgres") for store in stores):
        import psycopg  # noqa: F401  (once here, rather than in every life)
    with tempfile.TemporaryDirectory(prefix="scenario-") as scratch:
        performances = []
        for file, store in zip(arguments.files, stores, strict=True):
            try:
                performances.append(Performance(file, store, Path(tempfile.mkdtemp(dir=scratch))))
            except (OSError, ValueError, KeyError) as error:
                parser.error(f"{file} is not a scenario ({type(error).__name__}: {error}).")
        play_all(performances)
    for each in performances:
        print(each.record)


if __name__ == "__main__":
    main()
