"""A local model works through a task on a real MCP server. A policy has it look before it orders.

Needs the official SDK (pip install mcp). Usage: python examples/mcp_agent.py [MODEL]
"""

import asyncio
import sys
from functools import partial
from pathlib import Path

from mcp import Client, StdioServerParameters
from transformers import AutoModelForCausalLM, AutoTokenizer

import maskdecode as md
from maskdecode.agent import mcp_tools

TASK = "Count the milk in stock, then order 6 milk."
SERVER = StdioServerParameters(command=sys.executable, args=[str(Path(__file__).with_name("mcp_server.py"))])
# The default model was not trained on tools, so the mask may lead it. With one that was, drop `steer`.
POLICY = md.Policy(
    states={
        "look": md.specified("stock_*", steer=True),
        "order": md.specified("order_*", steer=True),
        "answer": md.none(),
    },
    transitions=[
        ("*", "user", "look"),
        ("look", "success stock_count", "order"),
        ("order", "success", "answer"),
    ],
)


def show(call, result):
    text = result if isinstance(result, Exception) else result.content[0].text
    print(f"{call.name}({call.arguments}) -> {text}  [steering {call.steering:.0%}]")


async def work(model, tokenizer):
    async with Client(SERVER) as client:
        conversation = md.Conversation(
            model,
            md.compile(await mcp_tools(client), tokenizer),
            policy=POLICY,
            on_text=partial(print, end="", flush=True),
            # A model this small would open its answer by imitating a tag.
            begin_suppress_tokens=[token for text, token in tokenizer.get_vocab().items() if text[0] in "<{"],
        )
        await conversation.arun(TASK, on_call=show, max_steps=6, max_new_tokens=64)
    return conversation


def main(model, tokenizer):
    print(TASK)
    conversation = asyncio.run(work(model, tokenizer))
    print(f"\n{conversation.stats}, hit rate {conversation.stats.hit_rate:.0%}")
    return conversation


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    main(AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name))
