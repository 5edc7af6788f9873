"""The stock OpenAI and Anthropic clients against `maskdecode serve MODEL`.

python examples/vllm_clients.py [URL] [API_KEY]
"""

import json
import sys

from anthropic import Anthropic
from openai import OpenAI

ROOM = {"type": "object", "properties": {"room": {"enum": ["hall", "kitchen"]}}, "required": ["room"]}
NAMES = ("lights_on", "lights_off", "unlock_door")
MESSAGES = [{"role": "user", "content": "It is dark in the hall."}]


def main(url: str = "http://127.0.0.1:8000", key: str = "unused") -> None:
    openai = OpenAI(base_url=f"{url}/v1", api_key=key)
    model = openai.models.list().data[0].id

    # All tools stay in the prompt, and two of them may be called.
    allowed = [{"type": "function", "function": {"name": name}} for name in ("lights_on", "lights_off")]
    completion = openai.chat.completions.create(
        model=model,
        messages=MESSAGES,
        tools=[{"type": "function", "function": {"name": name, "parameters": ROOM}} for name in NAMES],
        tool_choice={"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": allowed}},
        parallel_tool_calls=False,
        # The nearest legal call does no harm here. Without this, one that the mask overruled is refused.
        extra_body={"maskdecode": {"steer": ["lights_*"]}},
    )
    call = completion.choices[0].message.tool_calls[0].function
    print(call.name, json.loads(call.arguments))

    # The same prompt, so its cache is reused. For this turn, only the hall's door may be unlocked.
    message = Anthropic(base_url=url, auth_token=key).messages.create(
        model=model,
        max_tokens=256,
        messages=MESSAGES,
        tools=[{"name": name, "input_schema": ROOM} for name in NAMES],
        tool_choice={"type": "tool", "name": "unlock_door", "disable_parallel_tool_use": True},
        extra_body={"maskdecode": {"values": {"unlock_door": {"room": ["hall"]}}}},
    )
    for block in message.content:
        if block.type == "tool_use":
            print(block.name, block.input)
    for refused in message.model_extra["maskdecode"]["refused"]:
        print("refused:", refused["name"], refused["errors"])


if __name__ == "__main__":
    main(*sys.argv[1:])
