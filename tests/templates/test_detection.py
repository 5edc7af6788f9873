"""With no `format=`, a guide follows the chat template, or says that it cannot."""

import json

import pytest
from support.template_turns import ASKED, TOOLS, TemplateTurns, compiled
from support.templates import stand_in, trl_templates
from support.tiny import CHAT_TEMPLATE, build_tiny_tokenizer
from support.walks import accepts

import maskdecode as md
from maskdecode.errors import TokenizerError
from maskdecode.formats import FORMATS, Format
from maskdecode.schema.validation import Validator
from maskdecode.tokens.template import ChatTemplate

# One of each kind. tests/engines/test_all_templates.py checks them all.
KINDS = ("deepseekv4_1_flash", "gemma4_v6", "glm4moe", "gptoss", "lfm2_2_5", "muse_glimmer", "qwen3")


@pytest.mark.parametrize("name", KINDS)
def test_a_real_templates_turns_pass(name):
    if not (templates := trl_templates()):
        pytest.skip("trl is not installed")
    vocabulary = stand_in(templates[name])
    TemplateTurns(vocabulary).check(compiled(vocabulary)[0])


def invented(calls, think=(), end="<|over|>"):
    thought = "{{ m.reasoning_content }}".join(think)
    return (
        "{% for m in messages %}<|from|>{{ m.role }}<|says|>"
        f"{{% if m.reasoning_content %}}{thought}{{% endif %}}{{{{ m.content or '' }}}}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}{end}{{% endfor %}}"
        "{% if add_generation_prompt %}<|from|>assistant<|says|>{% endif %}"
    )


def each_call(text, joint=""):
    text = text.replace("NAME", "{{ c.function.name }}").replace(
        "JSON", "{{ c.function.arguments | tojson }}"
    )
    return (
        f"{{% for c in m.tool_calls %}}{text}{{{{ '' if loop.last else {json.dumps(joint)} }}}}{{% endfor %}}"
    )


def each_key(text, joint=""):
    text = text.replace("KEY", "{{ k }}").replace("RAW", "{{ v if v is string else v | tojson }}")
    text = text.replace("DUMPED", "{{ v | tojson }}") + f"{{{{ '' if loop.last else {json.dumps(joint)} }}}}"
    return f"{{% for k, v in c.function.arguments.items() %}}{text}{{% endfor %}}"


INVENTED = {
    "tokens": invented(each_call("<|zap|>NAME<|with|>JSON<|paz|>"), ("<|muse|>", "<|unmuse|>")),
    "plain text": invented(each_call("@@invoke NAME :: JSON @@end", "\n")),
    "guillemets": invented(
        "«calls»" + each_call("«fn»NAME«in»JSON«/fn»") + "«/calls»", ("«hm»\n", "\n«/hm»")
    ),
    "other keys": invented("[[ACT]][" + each_call('{"verb": "NAME", "with": JSON}', ", ") + "][[/ACT]]"),
    "index and id": invented(each_call('<do n="{{ loop.index }}" id="{{ c.id }}" f="NAME">JSON</do>', "\n")),
    "name twice": invented(each_call("<|to|>NAME<|body|><run NAME>JSON</run>")),
    "elements": invented(each_call("<op NAME>\n" + each_key("<in KEY>RAW</in>\n") + "</op>", "\n")),
    "element tokens": invented(each_call("<|op|>NAME" + each_key("<|k|>KEY<|v|>RAW<|e|>") + "<|po|>")),
    "brackets": invented(each_call("[[op NAME]]\n" + each_key("[[key KEY]]RAW[[/key]]\n") + "[[/op]]", "\n")),
    "keywords": invented("<|py|>" + each_call("NAME(" + each_key("KEY=DUMPED", ", ") + ")", "\n") + "<|yp|>"),
    "other signs": invented(each_call("<|fn|>NAME[" + each_key("KEY:=DUMPED", "; ") + "]<|nf|>")),
}


@pytest.mark.parametrize("name", INVENTED)
def test_an_invented_templates_turns_pass(name):
    vocabulary = stand_in(INVENTED[name])
    guide, said = compiled(vocabulary)
    assert (guide.format, said) == ("template", [])
    TemplateTurns(vocabulary).check(guide)


def test_calls_may_always_have_a_block_of_text_before_them():
    vocabulary = stand_in(
        "{% for m in messages %}<|from|>{{ m.role }}<|says|>{% if m.role != 'assistant' %}{{ m.content }}"
        "{% elif m.tool_calls %}<|aside|>{{ m.content or '' }}<|shut|>"
        + each_call("<|zap|>NAME<|with|>JSON<|paz|>")
        + "{% else %}<|final|>{{ m.content }}<|shut|>{% endif %}<|over|>{% endfor %}"
        "{% if add_generation_prompt %}<|from|>assistant<|says|>{% endif %}"
    )
    guide, said = compiled(vocabulary)
    assert said == []
    assert guide.prefill(md.required()).text == "<|aside|><|shut|><|zap|>"
    TemplateTurns(vocabulary).check(guide)
    reply = guide.parse("<|aside|>Wait.<|shut|><|zap|>nothing<|with|>{}<|paz|><|over|>")
    assert (reply.text, [call.name for call in reply.calls]) == ("Wait.", ["nothing"])


def test_a_turn_may_start_behind_results_with_no_token():
    vocabulary = stand_in(
        "{% for m in messages %}{% if m.role == 'tool' %}<results>{{ m.content }}</results>\n\n"
        "{% elif m.role == 'user' %}<|user|>{{ m.content }}<|model|>{% else %}{{ m.content }}"
        f"{each_call('<|zap|>NAME<|with|>JSON')}<|over|>{{% endif %}}{{% endfor %}}"
    )
    TemplateTurns(vocabulary).check(compiled(vocabulary)[0])


def test_a_template_that_demands_reasoning_gets_it_empty():
    demand = "{{ raise_exception('Think.') if m.role == 'assistant' and m.reasoning_content is not string }}"
    vocabulary = stand_in(INVENTED["tokens"].replace("<|says|>", "<|says|>" + demand, 1))
    history = [*ASKED, {"role": "assistant", "content": "Yes."}, *ASKED]
    assert b"<|says|>Yes.<|over|>" in vocabulary.spell(compiled(vocabulary)[0].prompt(history))


@pytest.mark.parametrize(
    "call", ["<op><NAME>JSON</NAME>", "<op>NAME:" + each_key("<KEY>RAW</KEY>") + "</op>"]
)
def test_calls_that_no_format_reproduces_are_shown_in_an_error(call):
    vocabulary = stand_in(invented(each_call(call)))
    with pytest.raises(TokenizerError, match=r"<op>.*no format reproduces.*format=.*Format\("):
        md.compile(TOOLS, vocabulary)
    assert compiled(vocabulary, format="hermes")[1] == []
    assert compiled(vocabulary, format=Format("op", "<op>", "", "", ":", "</op>", None))[1] == []


def test_a_template_without_calls_gets_hermes_and_keeps_its_thinking():
    vocabulary = stand_in(invented("") + "{{ '<think>' if add_generation_prompt }}")
    guide, said = compiled(vocabulary, strict=True)
    assert (guide.format, said) == ("hermes", [])
    assert guide.matcher(md.required(), after=guide.prompt(ASKED)).part == "thinking"
    assert accepts(
        guide, md.required(), '<think>a</think><tool_call>{"name":"get_time","arguments":{}}</tool_call>'
    )


@pytest.mark.parametrize("name", FORMATS)
def test_a_name_that_is_not_the_templates_is_warned_of(tiny_tokenizer, name):
    guide, said = compiled(tiny_tokenizer, format=name)
    assert guide.format == name
    assert [message.split()[-1] for message in said] == ["format='hermes'."] * (name != "hermes")


def test_the_proof_needs_no_validator_which_is_slow_to_import(monkeypatch):
    monkeypatch.delattr(Validator, "faults")
    assert compiled(stand_in(INVENTED["elements"] + "{# of this test #}"))[0].format == "template"


def test_a_template_is_probed_once(monkeypatch):
    template = CHAT_TEMPLATE + "{# of this test #}"
    md.compile(TOOLS, build_tiny_tokenizer(chat_template=template))
    monkeypatch.delattr(ChatTemplate, "render")
    assert md.compile(TOOLS[:1], build_tiny_tokenizer(chat_template=template)).format == "hermes"
