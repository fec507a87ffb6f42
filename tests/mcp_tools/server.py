"""An MCP server on the official SDK: on stdio, or on HTTP for each listening socket that it is sent."""

import asyncio
import base64
import os
import signal
import socket
import sys

import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from starlette.responses import Response

PNG = base64.b64decode("iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==")

server = MCPServer("shop", log_level="ERROR")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def refuse() -> str:
    raise ToolError("Out of stock.")


@server.tool(name="files.picture")
def picture() -> list:
    return [Image(data=PNG, format="png"), Image(data=b"<svg/>", format="svg+xml")]


@server.tool()
async def charge(ctx: Context, ledger: str, pipe: str) -> str:
    """Write a line in the ledger. The first time, tell the pipe, and hang."""
    first = not os.path.exists(ledger)
    with open(ledger, "a") as file:
        print(ctx.request_context.meta["repertory/idempotency-key"], file=file)
    if first:
        await ctx.report_progress(1, message="Charging.")
        with open(pipe, "w") as file:
            print(os.getpid(), file=file)
        await asyncio.Event().wait()
    return "Charged."


@server.tool()
async def grow(ctx: Context) -> str:
    server.add_tool(lambda: "Here.", name="grown")
    await ctx.notify_tools_changed()
    return "Grown."


@server.tool()
async def screenshot(ctx: Context) -> Image:
    await ctx.report_progress(1)  # So that the result comes in a stream.
    return Image(data=PNG + bytes(2_000_000), format="png")


@server.tool()
def misdeclared() -> int:
    return 7


server._tool_manager.get_tool("misdeclared").output_schema["required"] = ["absent"]
server.add_tool(lambda: "", name="malformed")
server._tool_manager.get_tool("malformed").parameters["properties"] = {"a": {"type": "no such type"}}


def serve_http(listener, era):
    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer sesame":
            app_or_refusal = Response(status_code=401)
        elif era == b"sessions" and headers.get(b"mcp-protocol-version", b"") >= b"2026":
            # As a server from before the protocol became stateless.
            app_or_refusal = Response(status_code=400)
        else:
            app_or_refusal = app
        await app_or_refusal(scope, receive, send)

    uvicorn.Server(uvicorn.Config(guarded, log_level="error")).run([socket.socket(fileno=listener)])


def fork_servers(orders):
    """Importing the SDK takes most of a server's start, so it is done once for all."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while (order := socket.recv_fds(orders, 100, 1))[0]:
        era, [listener], *_ = order
        if not (child := os.fork()):
            serve_http(listener, era)
            break
        os.close(listener)
        orders.send(b"%d" % child)


if len(sys.argv) == 1:
    server.run()
else:
    fork_servers(socket.socket(fileno=int(sys.argv[1])))
