"""A server on stdio that sends what the official SDKs would refuse to. Its `echo` returns the result it is given."""

import json
import sys

TOOLS = [
    {"name": "echo", "inputSchema": {}},
    {"name": "flood", "inputSchema": {"type": "object", "properties": [], "required": None}},
    {"name": "greet", "inputSchema": {"properties": {"name": {"pattern": r"^\p{L}+$"}, "any": True}}, "icons": 7},
    {"name": "button", "inputSchema": {}, "_meta": {"ui": {"visibility": ["app"]}}},
    {"name": "both", "_meta": {"ui": {"visibility": ["app", "model"]}}},
    {"name": "list", "inputSchema": {"type": "array"}},
    {"description": "Nameless."},
    None,
]


def answer(method, params):
    if method == "initialize":
        about = {"serverInfo": {"name": "odd", "version": "1"}, "instructions": "Greet first."}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, **about}}
    if method == "tools/list":
        return {"result": {"tools": TOOLS}}
    if method != "tools/call":
        return {"error": {"code": -32601, "message": "No such method."}}
    if params["name"] == "flood":
        return {"result": {"content": [{"type": "text", "text": "FLOOD"}], "structuredContent": {"id": 999}}}
    return {"result": json.loads(params["arguments"].get("result", "{}"))}


print("Listening.", flush=True)
for line in sys.stdin:
    if "id" in (asked := json.loads(line)):
        parts = [("jsonrpc", "2.0"), ("id", asked["id"]), *answer(asked["method"], asked.get("params")).items()]
        reply = json.dumps(dict(parts[::-1] if "id_last" in line else parts))
        print(reply.replace("FLOOD", "x" * 2**26) if "FLOOD" in reply else reply, flush=True)
