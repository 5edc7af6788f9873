"""Every mode in every format, from the prompt through the mask to the reply."""

import random

import pytest
from support.samples import CALLS, FORMATS, SCHEMAS, streamed, tools_of, written
from support.tiny import build_tiny_tokenizer
from support.walks import accepts, encode, spell, walk

import maskdecode as md

pytestmark = pytest.mark.filterwarnings("ignore::maskdecode.errors.MaskdecodeWarning")

ASK = [{"role": "user", "content": "Hi"}]
CHOICES = [
    md.auto(max_thinking=3),
    md.none(max_thinking=0),
    md.required(max_thinking=3, max_calls=2),
    md.required(max_thinking=0),
    md.specified("browser_*", max_thinking=0),
    md.specified("get*", max_thinking=0, max_calls=1),
    md.specified("get", "天气", max_thinking=0),
    md.specified("天气", max_thinking=0),
]

MISTRAL_TEMPLATE = (
    "<s>[AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS][INST] {{ messages[-1].content }}[/INST]"
)
LLAMA_HEADER = "<|start_header_id|>{{ %s }}<|end_header_id|>\n\n"
LLAMA_TEMPLATE = (
    f"{{% for m in messages %}}{LLAMA_HEADER % 'm.role'}{{{{ m.content }}}}<|eot_id|>{{% endfor %}}"
    f"{{% if add_generation_prompt %}}{LLAMA_HEADER % repr('assistant')}{{% endif %}}"
)


@pytest.fixture(scope="module")
def llama_tokenizer():
    control = ["<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|eot_id|>"]
    return build_tiny_tokenizer(control=control, tags=[], chat_template=LLAMA_TEMPLATE)


@pytest.fixture(params=["tiny", "llama", "smol", "qwen", "mistral"])
def tokenizer(request):
    return request.getfixturevalue(f"{request.param}_tokenizer")


@pytest.fixture(params=FORMATS)
def guide(request, tokenizer):
    return md.compile(tools_of(SCHEMAS), tokenizer, format=request.param)


def prompt(guide, choice):
    template = guide.tokenizer.chat_template or MISTRAL_TEMPLATE
    return guide.prompt(ASK, choice, chat_template=template)


def test_a_turn_goes_on_from_its_prompt(guide):
    rng, base = random.Random(guide.format), prompt(guide, md.auto())
    for choice in CHOICES:
        asked = prompt(guide, choice)
        assert asked[: len(base)] == base
        must_call = choice.mode in ("required", "specified")
        prefill = spell(guide, asked[len(base) :]).replace(b" ", b"")
        assert guide.prefill(choice).text.encode().replace(b" ", b"").startswith(prefill)
        if choice.mode == "specified":
            assert prefill.startswith(guide.engine.codec.format.opening.encode()[:-1]), choice

        ids = list(walk(guide, guide.matcher(choice, after=asked), rng))
        reply, turn = guide.parse(asked + ids), spell(guide, asked[len(base) :] + ids)
        assert reply == streamed(guide, ids, rng.choice([1, 2, 5]), after=asked)[0], turn
        assert not reply.truncated and len(reply.calls) <= (choice.max_calls or len(ids)), turn
        assert not must_call or (reply.calls and not reply.text), turn
        assert all(call.name in guide.allowed(choice) and not call.errors for call in reply.calls), turn


def test_each_mode_takes_its_own_turns_and_no_others(guide):
    click, get = (written(guide.format, [call]) for call in (CALLS[3], CALLS[0]))
    verdicts = {
        md.auto(): [True, True, True],
        md.auto("browser_*"): [True, True, False],
        md.required(): [False, True, True],
        md.specified("browser_*"): [False, True, False],
        md.none(): [True, False, False],
    }
    for choice, expected in verdicts.items():
        assert [accepts(guide, choice, turn) for turn in ("Hello.", click, get)] == expected, choice


def test_a_prefill_written_as_text_is_continued(guide):
    """As when the prompt was built by hand, in the tokenizer's own spelling."""
    base, turn = prompt(guide, md.auto()), written(guide.format, [CALLS[3]])
    for choice in (md.required(), md.specified("browser_*"), md.specified("browser_click")):
        text = guide.prefill(choice).text
        assert text and turn.startswith(text)
        asked = base + encode(guide, text)
        ids = [*encode(guide, turn.removeprefix(text)), guide.eos_token_ids[0]]
        assert all(map(guide.matcher(choice, after=asked).accept, ids))
        assert guide.parse(asked + ids) == md.Reply(calls=[md.Call(*CALLS[3], id="")])
        with pytest.raises(md.ChoiceError, match="does not allow"):
            guide.matcher(md.none(), after=asked)
