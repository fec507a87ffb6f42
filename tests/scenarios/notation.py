"""How scenarios write calls, entries and messages."""

import re

from repertory.actors import Call

_ENTRY_NAMES = {"compaction": "summary"}


def markers(text):
    return " ".join(re.findall(r"@\w+", text))


def parse_call(written):
    name, _, argument = written.removesuffix(")").partition("(")
    return Call(name, {"x": argument} if argument else {})


def written_call(name, arguments):
    return f"{name}({arguments.get('x', '')})"


def entry_row(entry):
    if entry.kind == "tool_result":
        return ["result", entry.data["name"], entry.error or "ok", markers(entry.text)]
    if entry.error == "model_error":
        return ["error"]
    if calls := entry.data.get("calls"):
        return ["calls", *(written_call(each["name"], each["arguments"]) for each in calls)]
    return [entry.error or _ENTRY_NAMES.get(entry.kind, entry.kind), markers(entry.text)]


def message_row(message):
    if message.role == "tool":
        return ["result", message.name, "error" if message.error else "ok", markers(message.text)]
    if message.calls:
        return ["calls", *(written_call(each.name, each.arguments) for each in message.calls)]
    return [message.role, markers(message.text)]
