"""The command that answers the calls which wait for a person."""

import json
from functools import partial
from typing import Annotated, Any

import typer

from ...actors import InvalidInput, StorageLocked
from ...extensions.approvals import Approvals, Receipt
from .addresses import Partition, offline
from .sources import Source, connected, is_url, reading
from .terminal import AsJson, complain, execute, print_json, print_table, spelled_out
from .transcript import call_text


def register(app: typer.Typer) -> None:
    app.command("approve")(approve_command)


def approve_command(
    source: Source,
    approval: Annotated[str | None, typer.Argument(help="The call's id. Without one, all are listed.")] = None,
    deny: Annotated[bool, typer.Option("--deny", help="Block the call.")] = False,
    reason: Annotated[str, typer.Option(help="Stored with the decision. A denial's is told to the model.")] = "",
    arguments: Annotated[str | None, typer.Option(metavar="JSON", help="Replaces the model's arguments.")] = None,
    as_json: AsJson = False,
    partition: Partition = None,
) -> None:
    """List the calls that wait for a person, or answer one. Exits with 1 if the answer comes too late."""

    async def list_all() -> None:
        if deny or reason or arguments is not None:
            raise InvalidInput("Name the call to answer. Without these options, the command lists the ids.")
        async with reading(source, partition) as host:
            waiting = await Approvals.pending(host)
            if as_json:
                for each in waiting:
                    print_json(each)
            elif waiting:
                chats = [await host.conversation(each.conversation_id, create=False) for each in waiting]
                rows = zip(waiting, chats, strict=True)
                print_table(
                    ["ID", "CONVERSATION", "CALL"],
                    [[each.id, chat.name or chat.id, call_text(each.tool, each.arguments)] for each, chat in rows],
                )
                for each in waiting:
                    if each.warning:
                        typer.echo(f"{each.id}: {spelled_out(each.warning)}")
            else:
                typer.echo("Nothing waits for approval.")

    async def answer(call: str) -> Receipt:
        edited = _edited(arguments, deny)
        decide = Approvals.deny if deny else partial(Approvals.allow, arguments=edited)
        if is_url(source):
            async with connected(source) as client:
                return await decide(client, call, reason=reason)
        try:
            async with offline(source, partition, "edit") as harness:
                return await decide(harness, call, reason=reason)
        except StorageLocked:
            raise InvalidInput(
                "The store is in use, and only its owner can answer. Give its server's URL in place of the store, "
                "or type /allow in its chat."
            ) from None

    if approval is None:
        execute(list_all())
        return
    receipt = execute(answer(approval))
    stands = receipt.status in ("accepted", "duplicate")
    if as_json:
        print_json(receipt)
    elif receipt.status == "accepted" and not is_url(source):
        typer.echo(f"{outcome(receipt)} The run goes on when the store is next opened.")
    else:
        (typer.echo if stands else complain)(outcome(receipt))
    raise typer.Exit(0 if stands else 1)


def outcome(receipt: Receipt) -> str:
    if receipt.status == "late" or receipt.decision is None:
        return "Too late: the call has expired or was aborted."
    verdict = receipt.decision.verdict
    return f"{verdict.capitalize()}." if receipt.status == "accepted" else f"It was {verdict} before, and that stands."


def _edited(arguments: str | None, deny: bool) -> dict[str, Any] | None:
    if arguments is None:
        return None
    if deny:
        raise InvalidInput("A denied call does not run. Drop --arguments, or --deny.")
    advice = """Write --arguments as a JSON object, as in '{"city": "Porto"}'."""
    try:
        edited = json.loads(arguments)
    except ValueError as error:
        raise InvalidInput(f"{advice} {error}") from None
    if not isinstance(edited, dict):
        raise InvalidInput(advice)
    return edited
