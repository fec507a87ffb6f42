"""Replaying a stored conversation against today's code."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from ....actors import Agent, Harness, InvalidInput, Json
from ..crashes import Coverage, Scenario, TrialFailed, crash_everywhere, crash_nowhere
from ..trial import Hang, Trial
from .apps import mcp_servers, options_for, safe_tools
from .calls import Calls, Tools
from .comparing import Comparison, excerpt
from .outside import fenced
from .player import Player, Setup
from .stage import Difference, Stage
from .steps import Step, plain

__all__ = ["Difference", "replay"]


def replay(
    app: Harness[Any] | Callable[[], Harness[Any]],
    recording: Mapping[str, Json],
    *,
    real: Collection[str] = (),
    stored: Collection[str] = (),
    ignore: Collection[str] = (),
    ignore_prompt: bool = False,
    setup: Setup | None = None,
    offline: bool = True,
    crashes: bool | str = True,
) -> Coverage:
    """Plays a recording from `repertory make-test` to the app's code. Raises `Difference` where the two first differ.

    The model, the users and the approvers do as they did. Replay-safe tools run, and the others give their recorded
    results. The app's own store is never opened.

    Args:
        app: A harness, or a function that makes one for each trial, so that each has fresh `deps`.
        real: Tools that run although they are unsafe or reach outside. They do so in every trial.
        stored: Replay-safe tools that are not to run either.
        ignore: Regular expressions for text that may differ, such as a date.
        ignore_prompt: Whether the system prompt may differ.
        setup: Is awaited with the conversation before its first input, to write its documents for example.
        offline: Whether all but the `real` tools are kept from the network, other programs and `ctx.environment`.
        crashes: Whether to go on under `crash_everywhere`. Or the one crash point to run, such as "after:7".
    """
    __tracebackhide__ = True
    for option, names in {"real": real, "stored": stored, "ignore": ignore}.items():
        if isinstance(names, str):
            raise InvalidInput(f"{option}= takes a list. Write {option}=[{names!r}].")
    if not (isinstance(recording, Mapping) and recording.get("runs")):
        raise InvalidInput('A recording is a dict with "runs". `repertory make-test` writes one.')
    make: Callable[[], Harness[Any]] = (lambda: app) if isinstance(app, Harness) else app
    script, first = plain(recording), make()
    if not isinstance(first, Harness):
        raise InvalidInput(f"The app is a Harness, or a function that returns one, and not {first!r:.80}.")
    require_tools(first, real, stored)
    runs = list(_runs_in(script))
    agents = [Agent.from_data(run["agent"]) for run in runs if "agent" in run]
    called = {call["name"] for run in runs for step in run["steps"] for call in step.get("calls", ())}
    servers = mcp_servers(first) if offline else []
    if remote := [name for name in real if name.startswith(tuple(f"{each}_" for each in servers))]:
        raise InvalidInput(f"{remote[0]} is the tool of an MCP server. To connect to that, pass offline=False too.")
    comparison = Comparison(ignore, None if ignore_prompt else [f"mcp_{each}" for each in servers])
    tools = Tools(safe_tools(first) - {*stored}, real)

    async def the_replay(trial: Trial) -> None:
        stage = Stage(trial, comparison)
        player = Player(script, stage, Calls(stage, tools), setup)
        options = options_for(make(), stage, player, agents, called, real, offline)
        try:
            await trial.run(player.play, **options | {"extensions": [*options["extensions"], player]})
        except Difference as difference:
            if names := ", ".join(stage.left_out):
                difference.add_note(f"Some tools have not run, so what they change is missing: {names}. See real=.")
            for report in trial.reports[-3:]:  # A transcript has only the type of an exception.
                difference.add_note(f"Reported: {excerpt(report.message)}")
            raise difference from next((each.error for each in reversed(trial.reports) if each.error), None)

    with fenced() if offline else nullcontext():
        covered = _undisturbed(the_replay)
        for name, wanted in tools.kept_offline.items():
            told = f"The tool {name} reached for {wanted}, so it gave its recorded result. Name it in stored= or real=."
            warnings.warn(told, stacklevel=2)
        return _with_crashes(the_replay, crashes if isinstance(crashes, str) else None) if crashes else covered


def _undisturbed(scenario: Scenario) -> Coverage:
    """What fails here has nothing to do with crashes, and is raised as it is."""
    __tracebackhide__ = True
    try:
        return crash_nowhere(scenario)
    except TrialFailed as failure:
        cause = failure.__cause__ or failure
    if isinstance(cause, Hang):
        cause.add_note("A recording has no signals, so a hook or a task that waits for one waits for ever.")
    raise cause.with_traceback(None) if isinstance(cause, Difference) else cause


def _with_crashes(scenario: Scenario, only: str | None) -> Coverage:
    __tracebackhide__ = True
    try:
        return crash_everywhere(scenario, only=only)
    except TrialFailed as failure:
        told = str(failure).replace("crash_everywhere(the_replay, seed=0, only=", "replay(..., crashes=")
        cause = None if isinstance(failure.__cause__, Difference) else failure.__cause__
        raise TrialFailed(told.replace("the_replay", "The replay", 1)) from cause


def require_tools(app: Harness[Any], real: Collection[str], stored: Collection[str]) -> None:
    """A slip in `stored` would let the tool run."""
    known = {each.name for extension in app.extensions.values() for each in extension.tools}
    remote = tuple(f"{each}_" for each in mcp_servers(app))
    for name in (*real, *stored):
        if name not in known and not str(name).startswith(remote):
            raise InvalidInput(f"The app has no tool {name!r}. It has: {', '.join(sorted(known)) or 'none'}.")
        if name in real and name in stored:
            raise InvalidInput(f"The tool {name} cannot be both real and stored. Drop one of the two.")


def _runs_in(recording: Step) -> Iterator[Step]:
    for run in recording["runs"]:
        yield run
        yield from (each for step in run["steps"] for below in step.get("subagents", ()) for each in _runs_in(below))
