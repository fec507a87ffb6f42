"""The tools of an MCP server, as ordinary durable tools."""

from .extension import MCP as MCP
