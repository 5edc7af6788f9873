"""A new format is a record and nothing else: the mask, the prompt and the parser all follow it."""

import random
import re
from pathlib import Path

import pytest
from support.comparison import Comparison
from support.samples import CALLS, OPEN_SCHEMAS, SCHEMAS, assert_stream_agrees
from support.tiny import CONTROL, build_tiny_tokenizer
from support.walks import accepts, random_walk, spell

import maskdecode as md
from maskdecode.formats import Format


def documented_format():
    page = (Path(__file__).parents[2] / "docs" / "formats.md").read_text(encoding="utf-8")
    namespace = {}
    exec(re.search(r"(?s)## Adding a format.*?```python\n(.*?)```", page)[1], namespace)
    return namespace["TAGGED"]


TAGS = ("<｜calls▁begin｜>", "<｜call▁begin｜>", "<｜sep｜>", "<｜call▁end｜>", "<｜calls▁end｜>")

NEW_FORMATS = [
    documented_format(),
    Format(
        "fenced",
        opening=TAGS[0],
        lead="",
        head=f"{TAGS[1]}function{TAGS[2]}",
        middle="\n```json\n",
        tail=f"\n```{TAGS[3]}",
        separator="\n",
        closing=TAGS[4],
        tags=TAGS,
    ),
    Format("react", opening="Action:", lead=" ", head="", middle="\nAction Input: ", tail="", separator=None),
    Format("lines", opening=">>>", lead="", head="", middle="\t", tail="\r", separator="\n>>>"),
    Format(
        "spaced",
        opening="CALL",
        lead=" ( ",
        head="",
        middle="= ",
        tail=" ;",
        separator=" & then ",
        closing=" ) .",
    ),
]


@pytest.fixture(params=NEW_FORMATS, ids=lambda format: format.name)
def comparison(request):
    format = request.param
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    template += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    tokenizer = build_tiny_tokenizer(control=[*format.tags, *CONTROL], chat_template=template)
    return Comparison(tokenizer, format, SCHEMAS | OPEN_SCHEMAS)


@pytest.mark.parametrize("comparison", NEW_FORMATS[1:3], indirect=True, ids=lambda format: format.name)
def test_its_masks_are_the_oracles(comparison):
    comparison.choose(md.auto(max_thinking=2)).along_walks(3)
    comparison.choose(md.specified("get*"), ["get", "get_file"]).along_walks(3)


def test_whatever_its_masks_allow_is_parsed_as_valid_calls(comparison):
    guide, rng, most = comparison.guide, random.Random(0), 0
    for choice in [md.required(), md.specified("get*")] * 15:
        ids = random_walk(guide, choice, rng)
        reply, turn = assert_stream_agrees(guide, ids, rng.choice([1, 3])), spell(guide, ids)
        assert reply.calls and not reply.text and not reply.truncated, turn
        assert all(call.name in guide.allowed(choice) and not call.errors for call in reply.calls), turn
        most = max(most, len(reply.calls))
    assert (most > 1) == (guide.engine.codec.format.separator is not None)


def test_its_prompts_write_calls_that_the_mask_and_the_parser_take_back(comparison):
    guide = comparison.guide
    calls = [md.Call(*call, id="") for call in (CALLS if guide.engine.codec.format.separator else CALLS[1:2])]
    asked = [{"role": "user", "content": "Hi"}]
    answered = guide.prompt([*asked, md.Reply(calls=calls).to_message()], add_generation_prompt=False)
    assert guide.parse(answered).calls == calls
    turn = spell(guide, answered[len(guide.prompt(asked)) : -2]).decode()
    assert accepts(guide, md.required(), turn)

    choice = md.specified("browser_*", max_thinking=0)
    prefill = spell(guide, guide.prompt(asked, choice)[len(guide.prompt(asked)) :]).decode()
    assert prefill.startswith(guide.engine.codec.format.opening) and guide.prefill(choice).text.startswith(
        prefill
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"opening": "\n<c>"}, "opening"),
        ({"middle": " "}, "middle"),
        ({"head": "### "}, "#"),
        ({"tail": ":##"}, "#"),
        ({"separator": "\n"}, "separator"),
    ],
)
def test_a_record_that_the_machine_cannot_follow_is_refused(change, message):
    fields = {"opening": "<c>", "lead": "", "head": "", "middle": ":", "tail": "</c>", "separator": "<c>"}
    with pytest.raises(md.MaskdecodeError, match=message):
        Format("broken", **fields | change)
