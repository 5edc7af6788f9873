"""Every real chat template's own turns pass with no `format=`, or `compile` says that they may not."""

import json

import pytest
from template_turns import TemplateTurns, compiled
from templates import llama_cpp_templates, stand_in, trl_templates
from walks import accepts

import maskdecode as md

REAL = {f"trl/{name}": source for name, source in trl_templates().items()}
REAL |= {f"llama.cpp/{name}": source for name, source in llama_cpp_templates().items()}

# No Format describes their calls.
BEYOND = ("/GigaChat3-10B-A1.8B", "/Kimi-K3", "/MiniMax-M3", "/openbmb-MiniCPM5-1B")


@pytest.mark.parametrize("name", REAL)
def test_its_turns_pass_or_it_is_warned_of(name):
    vocabulary = stand_in(REAL[name])
    (guide, said), turns = compiled(vocabulary), TemplateTurns(vocabulary)
    if name.endswith(BEYOND):
        assert guide.format == "hermes" and "no format reproduces" in said[0]
    elif "command-r-plus" in name:  # it moves its instructions, and ends no call, so no turn can be cut out
        listed = json.dumps([{"tool_name": "get_time", "parameters": {}}], indent=4)
        call = f"Action:\n```json\n{listed}\n```"
        assert accepts(guide, md.required(), call) and guide.parse(call).calls[0].name == "get_time"
    elif turns.writes_calls:
        assert all("does not escape quotes" in message for message in said)
        turns.check(guide)
    else:
        assert guide.format == "hermes"
