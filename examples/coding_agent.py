"""A coding agent in the terminal. Kill it at any moment; started again, it picks up where it was.

    python examples/coding_agent.py                                   # A scripted model, in a scratch folder.
    python examples/coding_agent.py --model ollama/qwen3 --directory ~/project
    python examples/coding_agent.py --model ollama/qwen3 --directory /srv/app --prefix "ssh build-host"

Without --prefix, the model's commands run on this machine with your rights. That is no sandbox.
Each project's conversation is kept outside it, in ~/.local/state/repertory.
"""

import argparse
import asyncio
import hashlib
import os
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from repertory.actors import Agent, Call, Entry, Harness, RepertoryError, Unanswered
from repertory.extensions import LocalEnvironment, PrefixEnvironment, Scripted, provider_for
from repertory.extensions.coding import Coding

INSTRUCTIONS = "You are a careful programmer. Read a file before you edit it, and run the code to check your change."


def scripted(request):
    last = request.messages[-1]
    match last.name, last.error:
        case None, _:
            return Call("write", {"path": "greet.sh", "content": "ehco Hello\n"})
        case "bash", None:
            return f"The script works now, and prints: {last.text}"
        case "bash", _:
            return Call("edit", {"path": "greet.sh", "old_text": "ehco", "new_text": "echo"})
    return Call("bash", {"command": "sh greet.sh"})


def show(event):
    if isinstance(event, Entry) and event.kind in ("assistant", "tool_result"):
        calls = [f"> {call['name']} {dict(call['arguments'])}" for call in event.data.get("calls", ())]
        text = "\n".join([*event.text.splitlines(), *calls])
        # What a file or a command holds must not drive the terminal.
        print("".join(each if each.isprintable() or each in "\n\t" else "\ufffd" for each in text), flush=True)


def converse(harness, name, prompts):
    """The loop runs only while the agent works, so that reading the next prompt needs no thread."""
    harness.subscribe(show)
    with asyncio.Runner() as runner:
        runner.run(harness.open())
        try:
            chat = runner.run(harness.conversation(name))
            runner.run(chat.idle())  # Whatever the last start left unfinished.
            for prompt in prompts:
                try:
                    runner.run(chat.ask(prompt))
                except Unanswered as error:
                    print(error, file=sys.stderr)
                except KeyboardInterrupt:
                    runner.run(chat.abort())
        finally:
            runner.run(harness.close())


def typed_prompts():
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if prompt := input("you: ").strip():
                yield prompt


def default_store(project):
    folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "repertory")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder / f"coding-{hashlib.sha256(os.fsencode(project)).hexdigest()[:16]}.db"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="PRESET/MODEL")
    parser.add_argument("--base-url")
    parser.add_argument("--directory", default=".")
    parser.add_argument("--prefix", help='such as "ssh HOST" or "docker exec -i CONTAINER"')
    parser.add_argument("--store", type=Path, help="a file outside the directory")
    options = parser.parse_args()

    if options.model is None:
        print("The model is scripted. Pass --model for a real one.")
        with tempfile.TemporaryDirectory() as scratch:
            agent = Agent("scripted/coder", INSTRUCTIONS, directory=scratch)
            harness = Harness("memory:", providers={"scripted": Scripted(scripted)}, extensions=[Coding()], agent=agent)
            converse(harness, "demo", ["Write a script that greets."])
        return

    directory = options.directory if options.prefix else os.path.abspath(os.path.expanduser(options.directory))
    project = f"{options.prefix or 'here'} {directory}"
    store = options.store or default_store(project)
    if not options.prefix and store.resolve().is_relative_to(Path(directory).resolve()):
        parser.error(f"The agent's tools, or `git clean`, could destroy {store}. Pass a --store outside {directory}.")
    harness = Harness(
        store,
        providers={options.model.partition("/")[0]: provider_for(options.model, options.base_url)},
        extensions=[Coding()],
        agent=Agent(options.model, INSTRUCTIONS, directory=directory),
        environment=partial(PrefixEnvironment, options.prefix) if options.prefix else LocalEnvironment,
    )
    converse(harness, project, typed_prompts())


if __name__ == "__main__":
    try:
        main()
    except RepertoryError as error:
        sys.exit(str(error))
