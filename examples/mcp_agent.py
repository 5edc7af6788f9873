"""A local model works through a task on a real MCP server. A policy has it look before it orders.

Needs the official SDK (pip install mcp). Usage: python examples/mcp_agent.py [MODEL]
"""

import sys
from functools import partial
from pathlib import Path

from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from transformers import AutoModelForCausalLM, AutoTokenizer

import maskdecode as md

TASK = "Count the milk in stock, then order 6 milk."
SERVER = StdioServerParameters(command=sys.executable, args=[str(Path(__file__).with_name("mcp_server.py"))])
POLICY = md.Policy(
    states={
        "look": md.specified("stock_*", max_calls=1),
        "order": md.specified("order_*", max_calls=1),
        "answer": md.none(),
    },
    transitions=[
        ("*", "user", "look"),
        ("look", "success stock_count", "order"),
        ("order", "success", "answer"),
    ],
)


def show(call, result):
    print(f"{call.name}({call.arguments}) -> {result!r}  [the mask removed {call.steering:.0%} at the name]")


def main(model, tokenizer):
    # The SDK is async and the conversation is not, so the client lives on a portal's event loop.
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Client(SERVER)) as client:

        def call_tool(name, /, **arguments):
            result = portal.call(client.call_tool, name, arguments)
            text = "\n".join(block.text for block in result.content if block.type == "text")
            if result.is_error:
                raise RuntimeError(text)
            return text

        guide = md.compile(portal.call(client.list_tools), tokenizer)
        handlers = {tool.name: partial(call_tool, tool.name) for tool in guide.tools}
        conversation = md.Conversation(
            model,
            guide,
            policy=POLICY,
            on_text=partial(print, end="", flush=True),
            # A model this small would open its answer by imitating a tag. Forced tokens pass any ban.
            begin_suppress_tokens=[token for text, token in tokenizer.get_vocab().items() if text[0] in "<{"],
        )
        print(TASK)
        conversation.run(TASK, handlers, on_call=show, max_steps=6, max_new_tokens=64)

    print(f"\n{conversation.stats}, hit rate {conversation.stats.hit_rate:.0%}")
    return conversation


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    main(AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name))
