"""The body of a masked chat request to vLLM. Prints JSON to post to /v1/chat/completions.

Start the server with `--logits-processors maskdecode.hosts.vllm:ToolCallProcessor`.
"""

import json
from typing import Any

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "parameters": {
                "type": "object",
                "properties": {"room": {"enum": ["hall", "kitchen"]}},
                "required": ["room"],
            },
        },
    }
    for name in ("lights_on", "lights_off", "unlock_door")
]


def request_body() -> dict[str, Any]:
    return {
        "messages": [{"role": "user", "content": "It is dark in the hall."}],
        "tools": TOOLS,  # all of them, always, so that the prefix cache holds
        "tool_choice": "auto",
        "vllm_xargs": {
            "maskdecode_tools": json.dumps(TOOLS),
            "maskdecode_mode": "specified",
            "maskdecode_names": ["lights_*"],
            "maskdecode_max_calls": 1,
        },
    }


if __name__ == "__main__":
    print(json.dumps(request_body()))
