"""A task on a real MCP server that survives being killed, and ends in a typed answer.

It saves after each call. Kill it at any point and run it again: it goes on from the file.
Needs the official SDK (pip install mcp). Usage: python examples/mcp_resume.py FILE [MODEL]
"""

import asyncio
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters
from pydantic import BaseModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import maskdecode as md
from maskdecode.agent import mcp_tools

TASK = "Count the bread in stock, then order 6 bread. Then report."
SERVER = StdioServerParameters(command=sys.executable, args=[str(Path(__file__).with_name("mcp_server.py"))])


class Report(BaseModel):
    item: str
    in_stock_before: int
    ordered: int


def policy(events):
    """Count first, order only what was counted, and then answer."""
    if ("call", "order_place") in events:  # never twice: one that has no result may have been placed
        return md.none()
    if counted := [event.arguments["item"] for event in events if event == ("success", "stock_count")]:
        return md.specified("order_place", values={"order_place": {"item": counted}}, steer=True)
    return md.specified("stock_*", steer=True)


async def main(path, model, tokenizer):
    def approve(call):
        if call.steered:
            return "That value is not allowed."
        conversation.save(path)  # if we die during the call, the model is told that it may have run
        return True

    def save(call, result):
        conversation.save(path)
        print(f"{call.name}({call.arguments}) -> {conversation.messages[-1]['content']}", flush=True)

    async with Client(SERVER) as client:
        guide = md.compile(await mcp_tools(client), tokenizer)
        if path.exists():
            task, conversation = None, md.Conversation.load(path, model, guide, policy=policy)
            print(f"Resuming behind {len(conversation.ids)} tokens.")
        else:
            task, conversation = TASK, md.Conversation(model, guide, policy=policy)
        reply = await conversation.arun(task, answer=Report, approve=approve, on_call=save)
    print(repr(reply.value))
    return reply.value


if __name__ == "__main__":
    name = sys.argv[2] if len(sys.argv) > 2 else "ibm-granite/granite-4.0-350m"
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    asyncio.run(main(Path(sys.argv[1]), model, AutoTokenizer.from_pretrained(name)))
