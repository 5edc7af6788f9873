"""A run of calls to the MCP filesystem server's tools, with made-up results. The last call quotes a file."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import maskdecode as md

FILE = """import csv
from pathlib import Path


def read_orders(path):
    with Path(path).open(newline="") as file:
        rows = list(csv.DictReader(file))
    return [row for row in rows if row["status"] != "void"]


def total(orders, tax=0.2):
    net = sum(float(order["price"]) * int(order["count"]) for order in orders)
    return round(net * (1 + tax), 2)


def report(path):
    orders = read_orders(path)
    print(f"{len(orders)} orders")
    print(f"total: {total(orders)}")
    return orders
"""

TASKS = [
    ("What is in /srv/shop?", "[DIR] src\n[FILE] orders.csv\n[FILE] README.md"),
    ("How large is /srv/shop/orders.csv?", "size: 48211\nmodified: 2031-05-06"),
    ("Make a folder /srv/shop/archive.", "Created."),
    ("Move orders.csv into it.", "Moved."),
    ("Search /srv/shop for files that match *.py.", "/srv/shop/src/report.py"),
    ("Read that file.", FILE),
]
QUOTING = "Write an exact copy of that text to /srv/shop/src/old_report.py."
MAX_NEW_TOKENS = 320


def run(model: Any, guide: md.Guide) -> Iterator[tuple[str, Counter[str]]]:
    """The pass that reads a message and the last result counts too."""
    conversation = md.Conversation(model, guide)
    steps = [("MCP calls", md.required(max_calls=1, steer=True), *task) for task in TASKS]
    steps.append(
        ("a call that quotes 20 lines", md.specified("write_file", max_calls=1, steer=True), QUOTING, "")
    )
    for name, choice, task, result in steps:
        conversation.user(task)
        before = conversation.stats
        for call in conversation.step(choice, max_new_tokens=MAX_NEW_TOKENS).calls:
            print(call.name, call.arguments)
            conversation.observe(call, result)
        used = conversation.stats - before
        yield name, Counter(tokens=used.forced + used.sampled, passes=used.passes)
