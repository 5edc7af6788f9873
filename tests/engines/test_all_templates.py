"""Every real chat template's own turns pass with no `format=`, or `compile` refuses it."""

import pytest
from support.template_turns import PLAN, WRITE, TemplateTurns, compiled
from support.templates import llama_cpp_templates, stand_in, trl_templates
from support.walks import accepts

import maskdecode as md

REAL = {f"trl/{name}": source for name, source in trl_templates().items()}
REAL |= {f"llama.cpp/{name}": source for name, source in llama_cpp_templates().items()}

# No Format describes their calls.
BEYOND = ("/GigaChat3-10B-A1.8B", "/Kimi-K3", "/MiniMax-M3", "/openbmb-MiniCPM5-1B")


@pytest.mark.parametrize("name", REAL)
def test_its_turns_pass_or_it_is_refused(name):
    vocabulary = stand_in(REAL[name])
    turns = TemplateTurns(vocabulary)
    try:
        guide, said = compiled(vocabulary)
    except md.TokenizerError as error:
        assert "no format reproduces" in str(error) if name.endswith(BEYOND) else not turns.writes_calls
        return
    assert not name.endswith(BEYOND)
    if "command-r-plus" in name:  # it moves its instructions, and ends no call, so its turn is cut out here
        written = vocabulary.spell(turns.turn([PLAN, WRITE])[1]).decode()
        turn = written[written.index("\nAction:\n") : written.index("]```\n")] + "]```\n"
        assert accepts(guide, md.required(), turn)
        assert [(call.name, call.arguments) for call in guide.parse(turn).calls] == [PLAN, WRITE]
    elif turns.writes_calls:
        assert all("does not escape quotes" in message for message in said)
        turns.check(guide)
    else:
        assert guide.format == "hermes"
