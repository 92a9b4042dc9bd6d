"""A tiny MCP server on stdio, for the example in docs/tools.md."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("warehouse", log_level="WARNING")
shelves = {"heat pump": 3, "thermostat": 40}


@server.tool()
def stock(item: str) -> str:
    """Say how many of an item are in the warehouse."""
    return f"{shelves.get(item, 0)} in stock"


if __name__ == "__main__":
    server.run()
