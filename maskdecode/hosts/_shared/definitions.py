"""Tools as plain JSON, which frameworks can store and which keys a cache of compiled catalogs.

It is OpenAI's shape. Where the mask follows another schema than the one shown, that is under "enforced".
"""

from typing import Any

from maskdecode.spec.declared import Declared
from maskdecode.spec.tools import Tool, read_tools


def to_definition(given: Any) -> dict[str, Any]:
    (tool,) = read_tools([given])
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    definition = {"type": "function", "function": function}
    return definition if tool.enforced == tool.parameters else definition | {"enforced": tool.enforced}


def from_definition(definition: dict[str, Any]) -> Any:
    """What `compile` takes."""
    if "enforced" not in definition:
        return definition
    shown = definition["function"]
    return Tool(**shown, declared=Declared(shown["parameters"], definition["enforced"]))
