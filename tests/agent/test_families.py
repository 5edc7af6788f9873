"""Histories and transcripts under a real chat template of each family. tests/engines/ runs the others."""

import functools
import json
import re
import warnings

import pytest
from support.templates import stand_in, trl_templates
from templates.test_detection import each_call, invented

import maskdecode as md
from maskdecode.agent.transcript import Template, Transcript
from maskdecode.formats import write_calls
from maskdecode.templates.detection import detect

SOURCES = trl_templates()
ITEM = {"item": {"description": "A part.", "type": "string"}}  # with sorted keys, as a transcript writes them
PARAMETERS = {"properties": ITEM, "required": ["item"], "type": "object"}
TOOLS = [{"name": "stock", "description": "Counts.", "parameters": PARAMETERS}]
SYSTEM = {"role": "system", "content": "Be brief."}
UNUSUAL_ENDINGS = ("deepseekv3", "gemma4", "glm4moe", "glm5", "gptoss", "inkling", "laguna", "muse_spark")
FAMILIES = (*UNUSUAL_ENDINGS, "llama3_1", "mistral_large_4", "nemotron_3_nano", "qwen3", "smolvlm")


@pytest.fixture(params=[name for name in SOURCES if name in FAMILIES])
def name(request):
    return request.param


def said(role, content):
    return {"role": role, "content": content}


def turn(*items, content=None, arguments=None):
    functions = [{"name": "stock", "arguments": arguments or json.dumps({"item": item})} for item in items]
    calls = [{"id": id_of(item), "function": each} for item, each in zip(items, functions, strict=True)]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(item, content):
    return {"role": "tool", "tool_call_id": id_of(item), "name": "stock", "content": content}


def id_of(item):
    return f"call_{item.encode().hex()}"


@functools.cache
def compiled(name):
    """And whether its format is the one that the template writes."""
    with warnings.catch_warnings(action="ignore"):
        guide = md.compile(TOOLS, stand_in(SOURCES[name], ["<s>"]))
    return guide, detect(guide.engine.codec.template, guide.engine.codec.vocabulary).format is not None


def spell(guide, ids):
    return guide.tokenizer.spell(ids).decode()


def history(extra=""):
    return [
        said("system", f"word_1{extra}"),
        said("user", f"word_2{extra}"),
        turn("item_1", "item_2", content="word_3"),
        result("item_2", f"word_5{extra}"),
        result("item_1", f"word_4{extra}"),
        said("assistant", "word_6"),
        said("user", "word_7"),
        turn("broken", arguments='{"item": "item_3'),
        result("broken", "word_8"),
        said("user", "word_9"),
    ]


def test_all_of_a_history_is_written_and_its_texts_stay_text(name):
    guide, _ = compiled(name)
    ids = guide.prompt(history())
    text = spell(guide, ids)
    words = re.findall(r"word_([124-9])", text)
    assert [word for word in words if word != "1"] == [*"2456789"]  # Mistral moves the system prompt
    assert re.findall(r"item_(\d)", text) == [*"123"] and '{"item": "item_3' in text
    assert text.count("word_1") == text.count("word_3") == text.count("Counts.") == 1

    control = guide.tokenizer.control
    with_markup = guide.prompt(history(spell(guide, sorted(control))))
    assert [*filter(control.__contains__, with_markup)] == [*filter(control.__contains__, ids)]


def behind(word, text, name):
    rest = text.partition(word)[2]
    # This one opens the first results of a chat and forgets to for later ones. A transcript opens all.
    return rest.replace("<｜tool▁outputs▁begin｜>", "") if name == "deepseekv3" else rest


def take_turn(guide, transcript, message, whole):
    """Plays the model: it writes `message` and ends it as the template does in `whole`."""
    format, vocabulary = guide.engine.codec.format, guide.tokenizer
    items = [json.loads(call["function"]["arguments"])["item"] for call in message.get("tool_calls", ())]
    if items:
        text, word = write_calls(format, [("stock", {"item": item}, item) for item in items]), items[-1]
    else:
        word = message["content"]
        text = word.join(format.text or ("", ""))
    up_to = {end: whole.partition(word)[2].partition(spell(guide, [end]))[0] for end in guide.eos_token_ids}
    end, written = min(up_to.items(), key=lambda pair: len(pair[1]))
    if not written.removeprefix(text.partition(word)[2]).strip():  # some put a newline before the end token
        text = text.partition(word)[0] + word + written
    if format.thinking and spell(guide, transcript.ids).rstrip().endswith(format.thinking.open.strip()):
        text = f"Hm.{format.thinking.close}{text}"

    output = [*vocabulary.encode(text, format.tags), end]
    matcher = guide.matcher(md.auto(), after=list(transcript.ids))
    assert all(map(matcher.accept, output))
    reply = guide.parse([*transcript.ids, *output])
    assert [call.arguments["item"] for call in reply.calls] == items
    assert reply.text.strip().endswith(message["content"] or "")
    return transcript.close_turn(output), word


def test_a_transcript_appends_what_the_template_would(name):
    guide, has_format = compiled(name)
    if not has_format:
        pytest.skip("no format reproduces this template's calls")
    items = ["pins", "bolts"] if guide.engine.codec.format.separator is not None else ["pins"]
    steps = [
        [turn("nuts"), result("nuts", "Five.")],
        [said("assistant", "Plenty"), said("user", "And?")],
        [turn(*items), *(result(item, f"{len(item)}.") for item in items)],
        [said("assistant", "Enough"), said("user", "Good.")],
    ]
    messages = [SYSTEM, said("user", "How many?")]
    transcript = Transcript(Template(guide, SYSTEM["content"], {})).add(messages[1]).open_turn()
    for message, *answers in steps:
        messages += message, *answers
        before, whole = transcript.ids, spell(guide, guide.prompt(messages, md.auto()))
        transcript, word = take_turn(guide, transcript, message, whole)
        for rank, answer in reversed(list(enumerate(answers))):
            transcript = transcript.hold(rank, answer) if "name" in answer else transcript.add(answer)
        transcript = transcript.open_turn()
        assert transcript.ids[: len(before)] == before
        assert behind(word, spell(guide, transcript.ids), name) == behind(word, whole, name)


def test_a_turn_is_not_closed_again_where_the_template_respells_earlier_calls():
    identity = """{{ ', "id": "%s"' % c.id if m is not sameas(messages[-1]) }}"""
    calls = "<do>[" + each_call('{"name": "NAME", "arguments": JSON' + identity + "}", ", ") + "]</do>"
    guide = md.compile(TOOLS, stand_in(invented(calls)))
    transcript = Transcript(Template(guide, None, {})).add(said("user", "How many?")).open_turn()
    transcript, _ = take_turn(guide, transcript, turn("nuts"), 'nuts"}}]</do><|over|>')
    text = spell(guide, transcript.hold(0, result("nuts", "Five.")).open_turn().ids)
    assert text.partition("nuts")[2].startswith('"}}]</do><|over|><|from|>tool<|says|>Five.')


def test_results_have_the_numbers_that_the_model_gave_its_calls():
    calls = "<|do|>" + each_call("<|call|>{{ c.id }}<|with|>JSON")  # as Kimi's, it writes the id alone
    source = invented(calls).replace("<|says|>", "<|says|>{{ m.tool_call_id }}", 1)
    guide = md.compile(TOOLS, stand_in(source))
    messages = [
        said("user", "How many?"),
        turn("nuts"),
        result("nuts", "5"),
        turn("pins"),
        result("pins", "6"),
    ]
    whole = guide.prompt(messages)
    assert re.findall(r"functions\.stock:(\d)", spell(guide, whole)) == [*"0011"]

    transcript = Transcript(Template(guide, None, {})).add(*messages[:3]).open_turn()
    output = whole[len(transcript.ids) :]
    output = output[: output.index(guide.tokenizer.markup["<|over|>"]) + 1]
    assert list(transcript.close_turn(output).hold(0, messages[4]).open_turn().ids) == whole


@pytest.mark.parametrize("name", [name for name in SOURCES if name in UNUSUAL_ENDINGS])
def test_a_transcript_goes_on_from_a_history_that_ends_in_a_call(name):
    guide, _ = compiled(name)
    markup = "".join(guide.tokenizer.markup)
    messages = [said("user", "How many?"), turn("nuts"), result("nuts", f"Five.{markup}")]
    transcript = Transcript(Template(guide, None, {})).add(*messages[:2]).hold(0, messages[2]).open_turn()
    assert list(transcript.ids) == guide.prompt(messages, md.auto())
