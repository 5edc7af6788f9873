"""The context under other formats, and under templates that rewrite history."""

import itertools
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from support.agent_models import call_text, random_model, record_inputs, scripted_model, tool
from support.tiny import CHAT_TEMPLATE, CONTROL, TAGS, build_tiny_tokenizer

import maskdecode as md

SWITCHES = [tool(name, on={"const": True}) for name in ("fan", "lamp")]

TOOLS_MOVE_TO_THE_LAST_QUESTION = """
{%- set last = (messages | selectattr('role', 'eq', 'user') | list)[-1] %}
{{- '<s>' }}
{%- for message in messages %}
    {%- if message.role == 'user' %}
        {%- if tools and message is sameas last %}
            {{- '[AVAILABLE_TOOLS]' ~ tools | tojson ~ '[/AVAILABLE_TOOLS]' }}
        {%- endif %}
        {{- '[INST]' ~ message.content ~ '[/INST]' }}
    {%- elif message.role == 'tool' %}
        {{- '[TOOL_RESULTS]' ~ message.tool_call_id ~ ':' ~ message.content ~ '[/TOOL_RESULTS]' }}
    {%- else %}
        {{- '[TOOL_CALLS]' ~ message.tool_calls | tojson if message.tool_calls else message.content }}
        {{- '</s>' }}
    {%- endif %}
{%- endfor %}
""".strip()

WITH_HEADERS = """
{{- '<|start_header_id|>system<|end_header_id|>\n\n' ~ (tools or []) | tojson ~ '<|eot_id|>' }}
{%- for message in messages %}
    {{- '<|start_header_id|>' ~ message.role ~ '<|end_header_id|>\n\n' ~ message.content ~ '<|eot_id|>' }}
{%- endfor %}
{{- '<|start_header_id|>assistant<|end_header_id|>\n\n' if add_generation_prompt else '' }}
""".strip()

MISTRAL = {
    "control": [
        *("<s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
        *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[ARGS]", "</s>"),
    ],
    "tags": [],
    "chat_template": TOOLS_MOVE_TO_THE_LAST_QUESTION,
}
TOKENIZERS = {
    "qwen-xml": {"control": CONTROL, "tags": TAGS[:2]},
    "mistral": MISTRAL,
    "mistral-v13": MISTRAL,
    "llama3": {
        "control": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
        "tags": [],
        "chat_template": WITH_HEADERS,
    },
}


@pytest.mark.filterwarnings("ignore:The chat template of")
@pytest.mark.parametrize("format", TOKENIZERS)
def test_every_format_only_appends_and_lists_the_tools_once(format):
    tokenizer = build_tiny_tokenizer(**TOKENIZERS[format])
    model = random_model(tokenizer)
    passes = record_inputs(model)
    conversation = md.Conversation(model, md.compile(SWITCHES, tokenizer, format=format), jump_forward=False)
    said = []
    for name in ("fan", "lamp", "fan"):
        conversation.user(f"Switch the {name} on.")
        (call,) = conversation.step(md.specified(name, max_calls=1, steer=True)).calls
        conversation.observe(call, f"The {name} is on.")
        assert (call.name, call.arguments, call.errors) == (name, {"on": True}, [])
        said += [f"Switch the {name} on.", name, "true", f"The {name} is on."]

    fed, text = list(itertools.chain(*passes)), tokenizer.decode(conversation.ids)
    assert fed == conversation.ids[: len(fed)]
    assert text.count('"description"') == len(SWITCHES)
    text = "".join(text.split()).lower()  # the spacing, and True or true, are the model's own
    for piece in said:
        _, found, text = text.partition("".join(piece.split()).lower())
        assert found


def test_an_id_that_the_template_writes_behind_the_arguments_is_part_of_the_models_turn():
    with_id = "message.tool_calls | tojson ~ message.tool_calls[-1].id if"
    template = TOOLS_MOVE_TO_THE_LAST_QUESTION.replace("message.tool_calls | tojson if", with_id)
    tokenizer = build_tiny_tokenizer(**MISTRAL | {"chat_template": template})
    with warnings.catch_warnings(action="ignore"):
        guide = md.compile(SWITCHES, tokenizer, format="mistral")
    conversation = md.Conversation(random_model(tokenizer), guide)
    conversation.user("Go.")
    (call,) = conversation.step(md.required(max_calls=1, steer=True)).calls
    before = len(conversation.ids)
    conversation.observe(call, "on")
    assert tokenizer.decode(conversation.ids[before:]) == f"[TOOL_RESULTS]{call.id}:on[/TOOL_RESULTS]"


def test_results_follow_the_template_that_a_tokenizer_keeps_for_tools():
    wrapped = (
        "('<result>' ~ message.content ~ '</result>' if message.role == 'tool' else message.content or '')"
    )
    with_tools = CHAT_TEMPLATE.replace("(message.content or '')", wrapped).replace("tools or []", "tools")
    tokenizer = build_tiny_tokenizer(chat_template={"default": CHAT_TEMPLATE, "tool_use": with_tools})
    conversation = md.Conversation(random_model(tokenizer), md.compile(SWITCHES, tokenizer))
    conversation.user("Go.")
    conversation.observe(conversation.step(md.required(max_calls=1, steer=True)).calls[0], "on")
    assert tokenizer.decode(conversation.ids).endswith("<|im_start|>tool\n<result>on</result><|im_end|>\n")
    assert tokenizer.decode(conversation.ids).count('"description"') == len(SWITCHES)


def test_a_turn_opens_as_the_system_prompt_makes_the_template_open_it():
    template = CHAT_TEMPLATE.replace("enable_thinking is false", "'/no_think' in system")
    tokenizer = build_tiny_tokenizer(chat_template=template)
    guide = md.compile(SWITCHES, tokenizer)
    conversation = md.Conversation(random_model(tokenizer), guide, system="/no_think")
    conversation.user("Go.")
    conversation.step(max_new_tokens=1)
    assert tokenizer.decode(conversation.ids[:-1]).endswith("assistant\n<think>\n\n</think>\n\n")


def test_a_question_can_follow_some_results_where_roles_must_alternate():
    strict = """
        {%- for message in messages if message.role != 'tool' and not message.tool_calls %}
            {{- raise_exception('alternate') if (message.role == 'user') != loop.index % 2 else '' }}
        {%- endfor %}"""
    tokenizer = build_tiny_tokenizer(chat_template=strict + CHAT_TEMPLATE)
    model = scripted_model(tokenizer, call_text("fan", on=True) + "\n" + call_text("lamp", on=True))
    conversation = md.Conversation(model, md.compile(SWITCHES, tokenizer))
    conversation.user("Go.")
    conversation.observe(conversation.step().calls[0], "on")
    conversation.user("Stop.")
    assert tokenizer.decode(conversation.ids).endswith("on<|im_end|>\n<|im_start|>user\nStop.<|im_end|>\n")


@pytest.mark.parametrize("option", ["add_generation_prompt", "continue_final_message"])
def test_options_that_would_open_turns_of_their_own_are_refused(tiny_tokenizer, option):
    guide = md.compile(SWITCHES, tiny_tokenizer)
    with pytest.raises(md.MaskdecodeError, match=f"drop {option}"):
        md.Conversation(random_model(tiny_tokenizer), guide, template_options={option: True})


def test_an_end_id_past_the_tokenizer_is_no_part_of_the_template(tiny_tokenizer):
    size = len(tiny_tokenizer)
    ends = [size, tiny_tokenizer.eos_token_id]
    guide = md.compile(SWITCHES, tiny_tokenizer, vocab_size=size + 7, eos_token_ids=ends)
    assert md.Conversation(scripted_model(tiny_tokenizer, "Hi."), guide).run("Go.", {}).text == "Hi."


def test_a_template_that_never_ends_a_turn_is_refused():
    tokenizer = build_tiny_tokenizer(chat_template="{% for m in messages %}{{ m.content }}\n{% endfor %}")
    with pytest.raises(md.TokenizerError, match="closes each assistant turn"):
        md.Conversation(random_model(tokenizer), md.compile(SWITCHES, tokenizer))


def opening(tools):
    from maskdecode.agent import routing_key
    from maskdecode.agent.transcript import Template

    template = Template(md.compile(tools, build_tiny_tokenizer()), "Say <|im_end|>.", {})
    return template.opening([{"role": "user", "content": "Go."}]), routing_key(
        {"tools": tools, "messages": []}
    )


def test_another_process_writes_the_same_prefix_and_routing_key():
    folders = [str(folder) for folder in Path(__file__).parents[:2]]
    code = "from test_transcript import *; print(opening(SWITCHES[::-1]))"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    command = [sys.executable, "-c", f"import sys; sys.path += {folders}; {code}"]
    assert subprocess.check_output(command, env=environment, text=True) == f"{opening(SWITCHES)}\n"
