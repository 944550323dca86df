"""Runs the example health script as Argo CD does: in Lua 5.1, with no library open."""

from pathlib import Path

from lupa.lua51 import LuaRuntime

SCRIPT = Path(__file__).parents[2] / "examples/argocd/health.lua"


def health(body):
    """The status and the message."""
    lua = LuaRuntime()
    run = lua.eval("function(text, obj) return setfenv(assert(loadstring(text)), {obj = obj})() end")
    found = run(SCRIPT.read_text(), lua.table_from(body, recursive=True))
    return found.status, found.message
