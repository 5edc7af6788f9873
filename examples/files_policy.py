"""Write only what you have read, inside notes/. For npm's @modelcontextprotocol/server-filesystem.

maskdecode run --model MODEL --mcp 'npx -y @modelcontextprotocol/server-filesystem .' \\
    --policy examples/files_policy.py:policy TASK
"""

import maskdecode as md

# The tools are named, so one that the server gains later is not allowed by accident.
TOOLS = md.auto("read_*", "list_*", "search_files", "get_file_info", "write_file", "edit_file")


def policy(events):
    read = []
    for event in events:
        if event in [("success", "read_file"), ("success", "read_text_file")]:
            read.append(event.arguments["path"])
    writable = {"path": md.under("notes") & read}
    return TOOLS & md.auto(values={"write_file": writable, "edit_file": writable})
