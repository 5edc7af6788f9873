"""Where the mask overruled the model: on scripted scores, in `generate`, and in `Decoder`."""

import copy
import json
import warnings
from typing import Literal

import numpy as np
import pytest
import torch
from support.agent_models import call_text, random_model, scripted_model
from support.syntaxes import SYNTAXES, turn_in
from transformers import pipeline

import maskdecode as md
from maskdecode.agent import Decoder
from maskdecode.runtime.watch import mask_and_watch, read, watch_on_device

LINE = {
    "type": "object",
    "properties": {"sku": {"enum": ["A1", "B2"]}, "count": {"type": "integer", "minimum": 0, "maximum": 9}},
    "required": ["sku", "count"],
}
PROPERTIES = {
    "amount": {"type": "integer", "minimum": 10, "maximum": 100},
    "file": {"enum": ["report_final.txt", "notes.txt"]},
    "code": {"type": "string", "pattern": "^[a-z]+$"},
    "note": {"type": "string", "maxLength": 8},
    "urgent": {"type": "boolean"},
    "sizes": {"type": "array", "items": {"type": "integer", "maximum": 5}, "minItems": 2, "maxItems": 3},
    "lines": {"type": "array", "items": LINE},
    "a/b": {"const": 1},
}
TOOLS = [
    {"name": "refund", "parameters": {"type": "object", "properties": PROPERTIES}},
    {"name": "order", "parameters": LINE},
]
MESSAGES = [{"role": "user", "content": "Go."}]


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(TOOLS, tiny_tokenizer)


def wishes(guide, start, *turns, gap=10):
    """A logits processor for a model that wants the first of `turns` that it can still write."""

    def add(ids, scores):
        scores = scores.clone()
        for row, sequence in zip(scores, ids, strict=True):
            written = guide.tokenizer.decode(sequence[start:])
            for rank, turn in reversed(list(enumerate(turns))):
                rest = (turn + "<|im_end|>").removeprefix(written)
                if rest and (turn + "<|im_end|>").startswith(written):
                    row[guide.tokenizer.encode(rest)[0]] = 60 - gap * rank
        return scores

    return add


def watched(guide, wanted, written, choice=None, gap=10):
    """The reply of a model that wants one turn, and falls back on another."""
    ids = guide.prompt(MESSAGES)
    start, processor = len(ids), guide.processor(choice, watch=True)
    model = wishes(guide, start, wanted, written, gap=gap)
    while ids[-1] not in guide.eos_token_ids and len(ids) < start + 300:
        inputs = torch.tensor([ids])
        ids.append(int(processor(inputs, model(inputs, torch.zeros(1, guide.vocab_size))).argmax()))
    assert guide.tokenizer.decode(ids[start:-1]) == written
    return processor.replies([ids])[0]


def places(steered):
    return [(entry.path, entry.wanted) for entry in steered]


def raw_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


A1 = {"sku": "A1", "count": 1}
BENT = [
    ("refund", {"amount": 250}, {"amount": 25}, "/amount", "250"),
    ("refund", {"amount": -40}, {"amount": 40}, "/amount", "-"),
    ("refund", {"urgent": True, "amount": 7}, {"urgent": True, "amount": 70}, "/amount", "7"),
    ("refund", {"file": "report_draft.txt"}, {"file": "report_final.txt"}, "/file", "report_d"),
    ("refund", {"code": "ab cd"}, {"code": "abcd"}, "/code", "ab "),
    ("refund", {"note": "black tea"}, {"note": "black te"}, "/note", "black tea"),
    ("refund", {"sizes": [1, 2, 7]}, {"sizes": [1, 2, 5]}, "/sizes/2", "7"),
    ("refund", {"sizes": [1, 2, 3, 4]}, {"sizes": [1, 2, 3]}, "/sizes", ","),
    ("refund", {"sizes": [1]}, {"sizes": [1, 1]}, "/sizes/1", "]"),
    ("refund", {"lines": [A1, A1 | {"count": 12}]}, {"lines": [A1, A1]}, "/lines/1/count", "12"),
    ("refund", {"lines": [], "a/b": 2}, {"lines": [], "a/b": 1}, "/a~1b", "2"),
    ("order", {"sku": "A1"}, A1, "/count", ""),
    ("order", {"count": 1}, {"count": 1, "sku": "B2"}, "/sku", ""),
    ("order", {}, A1, "/sku", ""),
    ("order", {"sku": "A1", "cost": 1}, A1, "/count", ""),
    ("order", A1 | {"colour": "red"}, A1, "", ""),
]


@pytest.fixture(scope="module", params=SYNTAXES, ids=lambda format: format.name)
def syntax(request, tiny_tokenizer):
    with warnings.catch_warnings(action="ignore"):  # the template writes another
        return request.param, md.compile(TOOLS, tiny_tokenizer, format=request.param)


@pytest.mark.parametrize(("name", "wanted", "written", "path", "text"), BENT)
def test_a_changed_value_is_named(syntax, name, wanted, written, path, text):
    format, guide = syntax
    reply = watched(guide, turn_in(format, (name, wanted)), turn_in(format, (name, written)))
    is_repair = name == "order"  # a required key was added, or one was dropped that the tool lacks
    (call,) = reply.calls if is_repair else reply.refused
    (entry,) = call.steered
    assert (entry.path, reply.steered, reply.steering) == (path, [], None)
    assert (len(reply.calls), len(call.errors)) == ((1, 0) if is_repair else (0, 1))
    assert entry.wanted and entry.wanted.startswith(text)
    assert entry.share > 0.99 > 0.01 > call.steering


@pytest.mark.parametrize(
    ("wanted", "written"),
    [
        ('{"amount": 25}', '{"amount": 25}'),
        ('{"amount":' + " " * 200 + "25}", None),
        ("{'amount': 25}", '{"amount": 25}'),
        ('{"note": "a\nb"}', '{"note": "a\\nb"}'),
        ('"{}"', "{}"),
    ],
)
def test_spelling_is_no_meaning(guide, wanted, written):
    if written is None:  # as much spacing as the mask takes
        fitting = (f'{{"amount":{" " * count}25}}' for count in range(200, 0, -1))
        written = next(each for each in fitting if _passes(guide, raw_call("refund", each)))
    reply = watched(guide, raw_call("refund", wanted), raw_call("refund", written))
    assert reply.calls[0].steered == reply.steered == []


def _passes(guide, text):
    return all(map(guide.matcher().accept, guide.tokenizer.encode(text)))


def test_a_key_that_is_lost_by_the_declared_order_is_named(tiny_tokenizer):
    guide = md.compile(TOOLS, tiny_tokenizer, key_order="declared")
    wanted, written = {"urgent": True, "file": "notes.txt"}, {"urgent": True, "a/b": 1}
    lost = watched(guide, call_text("refund", **wanted), call_text("refund", **written))
    assert places(lost.refused[0].steered) == [("/a~1b", "f")]


def test_the_share_is_the_probability_that_was_removed(guide):
    wanted, written = call_text("refund", amount=250), call_text("refund", amount=25)
    (entry,) = watched(guide, wanted, written, gap=1).refused[0].steered
    assert entry.share == pytest.approx(torch.tensor(1.0).sigmoid().item())
    assert str(entry) == "the model wanted '250' at /amount, and the mask removed 73%"
    assert watched(guide, wanted, written, gap=-1).calls[0].steered == []


def test_each_call_has_its_own_places(syntax):
    format, guide = syntax
    before = [("order", A1), ("refund", {})] * (format.separator is not None)
    turns = (turn_in(format, *before, ("refund", {"code": "a", "amount": amount})) for amount in (250, 25))
    reply = watched(guide, *turns)
    assert [places(call.steered) for call in reply.calls] == [[]] * len(before)
    assert [places(call.steered) for call in reply.refused] == [[("/amount", "250")]]


def test_the_values_of_a_turn_steer_like_a_schema(syntax):
    format, guide = syntax
    turns = (turn_in(format, ("refund", {"code": code})) for code in ("draft", "done"))
    (call,) = watched(guide, *turns, md.auto(values={"refund": {"code": ["done"]}}, steer=True)).calls
    assert (places(call.steered), call.errors) == ([("/code", "dr")], [])


def test_another_tool_or_a_call_that_was_wanted_is_seen_in_every_syntax(syntax):
    format, guide = syntax
    wanted = turn_in(format, ("refund", {}))
    reply = watched(guide, wanted, turn_in(format, ("order", A1)), md.specified("order"))
    assert (places(reply.steered), reply.calls[0].steered) == ([("", "r")], [])
    assert reply.calls[0].steering > 0.99
    prose = format.opening[:-1] + "." if format.opening != "<tool_call>" else "No."
    reply = watched(guide, wanted, prose, md.none())
    assert [entry.path for entry in reply.steered] == [""] and reply.steering > 0.99


def test_a_key_in_another_order_is_no_meaning(syntax):
    format, guide = syntax
    with warnings.catch_warnings(action="ignore"):
        guide = md.compile(TOOLS, guide.tokenizer, format=format, key_order="declared")
    turns = (turn_in(format, ("order", each)) for each in ({"count": 1, "sku": "A1"}, A1))
    assert watched(guide, *turns).calls[0].steered == []


def test_a_text_reply_says_when_the_model_wanted_a_call(guide):
    call = call_text("order", **A1)
    for before in ("", "<think>\nhm\n</think>\n\n", "One moment.\n"):
        reply = watched(guide, before + call, before + "No.", md.none())
        assert places(reply.steered) == [("", "<tool_call>")]
        assert reply.steering == pytest.approx(reply.steered[0].share) == pytest.approx(1, abs=1e-3)
    content = watched(guide, "No.", "No.", md.none())
    assert (content.steered, content.steering) == ([], 0)
    thoughtless = watched(guide, "<think>\nhm", "No.", md.none(max_thinking=0))
    assert (thoughtless.steered, thoughtless.steering) == ([], 0)


def test_a_reply_says_when_the_model_wanted_text_or_another_tool(guide):
    call = call_text("order", **A1)
    assert places(watched(guide, "No.", call, md.required()).steered) == [("", "N")]
    reply = watched(guide, call_text("refund"), call, md.specified("order"))
    assert (places(reply.steered), reply.calls[0].steered) == ([("", "r")], [])
    assert reply.calls[0].steering > 0.99


def generate(model, guide, prompts, processors, **options):
    width = max(map(len, prompts))
    pad = guide.tokenizer.pad_token_id
    ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts])
    options = {"max_new_tokens": 120, "pad_token_id": pad} | options
    return model.generate(ids, attention_mask=ids != pad, logits_processor=processors, **options)


def assert_same_steering(reply, expected):
    def summary(turn):
        calls = turn.calls + turn.refused
        entries = [*turn.steered, *(entry for call in calls for entry in call.steered)]
        return places(entries), [*(entry.share for entry in entries), *(call.steering for call in calls)]

    found, shares = summary(expected)
    assert found
    assert summary(reply) == (found, pytest.approx(shares, abs=1e-3))


@pytest.mark.parametrize("search", ["beams", "samples", "assistant", "lookup"])
def test_any_search_reports_what_a_replay_of_its_sequence_does(tiny_tokenizer, guide, search):
    model, prompt = random_model(tiny_tokenizer), guide.prompt(MESSAGES)
    options = {
        "beams": {"num_beams": 3, "num_return_sequences": 3},
        "samples": {"do_sample": True, "num_return_sequences": 3},
        "assistant": {"assistant_model": random_model(tiny_tokenizer, num_hidden_layers=1)},
        "lookup": {"prompt_lookup_num_tokens": 4},
    }[search]
    choice = md.specified("order", max_calls=1, max_thinking=0)
    processor, replay = guide.processor(choice, watch=True), guide.processor(choice, watch=True)
    sequences = generate(model, guide, [prompt], [processor], **options)
    for sequence, reply in zip(sequences, copy.deepcopy(processor).replies(sequences), strict=True):
        logits = model(sequence[None]).logits
        for end in range(len(prompt), len(sequence)):
            replay(sequence[None, :end], logits[:, end - 1])
        assert_same_steering(reply, replay.replies(sequence[None])[0])


def test_rows_of_a_batch_have_their_own_choices_prompts_and_budgets(tiny_tokenizer, guide):
    prompts = [guide.prompt([{"role": "user", "content": text}]) for text in ("Go.", "Go on, then.", "Hm.")]
    long = call_text("refund", amount=250), call_text("refund", amount=25, code="z" * 60)
    wishing = wishes(guide, max(map(len, prompts)), *long, "No.")
    processor = guide.processor([md.auto(), md.none(), md.auto()], finish_within=60, watch=True)
    options = {"return_dict_in_generate": True}
    output = generate(random_model(tiny_tokenizer), guide, prompts, [wishing, processor], **options)
    calling, answering, _ = processor.replies(output)
    assert places(calling.refused[0].steered)[0] == ("/amount", "250")
    assert calling.refused[0].cut_short
    assert (answering.text, answering.truncated, answering.steering > 0.99) == ("No.", False, True)


def test_watching_changes_no_token_and_without_it_nothing_is_measured(tiny_tokenizer, guide):
    model, choice = random_model(tiny_tokenizer), md.specified("order", max_calls=1, max_thinking=0)
    plain, watching = guide.processor(choice, watch=False), guide.processor(choice)
    prompts = [guide.prompt(MESSAGES, choice)]
    sequences = generate(model, guide, prompts, [plain])
    assert torch.equal(sequences, generate(model, guide, prompts, [watching]))
    (reply,) = plain.replies(sequences)
    assert reply == guide.parse(sequences[0])
    assert (reply.calls[0].steering, reply.calls[0].steered) == (None, [])
    assert watching.replies(sequences)[0].refused[0].steered


@pytest.mark.parametrize(
    "options", [{}, {"return_full_text": False}, {"return_tensors": True}, {"batch_size": 2}]
)
def test_a_pipelines_output_has_replies(tiny_tokenizer, guide, options):
    turns = {"a": call_text("refund", amount=250), "b": call_text("refund", amount=25)}

    def wishing(ids, scores):
        start = ids[0].tolist().index(ord("\n"), ids[0].tolist().index(guide.eos_token_ids[0]) + 2) + 1
        wants = [turns[chr(row[3])] for row in ids.tolist()]
        rows = zip(ids[:, None], scores[:, None], wants, strict=True)
        return torch.cat([wishes(guide, start, turn, turns["b"])(*row) for *row, turn in rows])

    generator, processor = (
        pipeline("text-generation", random_model(tiny_tokenizer), tokenizer=tiny_tokenizer),
        guide.processor(),
    )
    chats = [[{"role": "user", "content": text}] for text in "ab"]
    output = generator(
        chats, logits_processor=[wishing, processor], max_new_tokens=60, do_sample=False, **options
    )
    bent, meant = processor.replies(output)
    assert (bent.calls, bent.refused[0].arguments) == ([], {"amount": 25})
    assert (meant.refused, meant.calls[0].arguments) == ([], {"amount": 25})
    with pytest.raises(md.MaskError, match="not seen that output"):
        processor.replies([{"generated_text": "Hello."}])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_watch_on_a_device_is_that_of_the_cpu(dtype):
    random = np.random.default_rng(0)
    scores = torch.tensor(random.normal(0, 4, (4, 320)), dtype=dtype)
    scores[3] -= 50
    bitmasks = random.integers(-(2**31), 2**31, (4, 10), np.int32)
    bitmasks[0], bitmasks[1, 1:] = -1, 0
    masked, on_cpu = mask_and_watch(scores, bitmasks)
    assert [bool(step.rivals) for step in on_cpu] == [False, True, True, True]
    for ours, theirs in zip(on_cpu[1:], read(watch_on_device(scores, masked))[1:], strict=True):
        assert ours[:2] == pytest.approx(theirs[:2], abs=1e-5)
        assert sorted(dict(ours.rivals).values()) == pytest.approx(
            sorted(dict(theirs.rivals).values()), abs=1e-5
        )


def test_in_generate_another_spelling_is_written_and_prose_counts_for_the_answer(guide):
    wanted, written = (call_text("order", sku=sku, count=1) for sku in ("b2", "B2"))
    reply = watched(guide, wanted, written)
    assert (reply.calls[0].arguments["sku"], reply.calls[0].steered) == ("B2", [])
    ids, processor = (
        torch.tensor([guide.prompt(MESSAGES)]),
        guide.processor(md.auto(answer=REPORT, max_thinking=0)),
    )
    scores = wishes(guide, ids.shape[1], "Sure.", written)(ids, torch.zeros(1, guide.vocab_size))
    assert processor(ids, scores)[0, guide.tokenizer.encode("<tool_call>")].isneginf().all()


@pytest.mark.parametrize("watch", [False, True])
@pytest.mark.parametrize("given", [[[1, 2, 3]], [1, 2, 3], "text", [[1], [1, 2]]])
def test_sequences_of_another_generate_are_refused(guide, watch, given):
    processor = guide.processor(watch=watch)
    processor(torch.tensor([[7, 8]]), torch.zeros(1, guide.vocab_size))
    with pytest.raises(md.MaskError, match="`generate` returned"):
        processor.replies(given)


@pytest.mark.parametrize("jump_forward", [True, False])
def test_the_decoder_sees_what_forced_tokens_overruled(tiny_tokenizer, guide, jump_forward):
    model = scripted_model(tiny_tokenizer, call_text("refund", file="report_draft.txt"))
    decoder = Decoder(model, guide, jump_forward=jump_forward)
    turn = decoder.generate(guide.prompt(MESSAGES), md.auto(max_calls=1), max_new_tokens=90, finish=True)
    (call,) = turn.reply.refused
    assert call.arguments["file"] == "report_final.txt"
    assert places(call.steered)[0] == ("/file", "report_d")


def test_the_decoder_and_generate_agree(tiny_tokenizer, guide):
    model, choice = random_model(tiny_tokenizer), md.specified("order", max_calls=1, max_thinking=0)
    prompt, processor = guide.prompt(MESSAGES), guide.processor(choice, watch=True)
    (expected,) = processor.replies(generate(model, guide, [prompt], [processor]))
    reply = Decoder(model, guide, jump_forward=False).generate(prompt, choice).reply
    assert_same_steering(reply, expected)


def test_a_number_that_spacing_ends_is_named_like_any_other(guide):
    wanted, written = (raw_call("refund", f'{{"amount": {n}\n, "code": "a"}}') for n in (250, 25))
    assert places(watched(guide, wanted, written).refused[0].steered) == [("/amount", "250")]


REPORT = {"type": "object", "properties": PROPERTIES, "required": ["amount"]}
BENT_ANSWERS = [
    (REPORT, '{"amount": 250}', '{"amount": 25}', "/amount", "250"),
    (REPORT, '{"sizes": [1, 7], "amount": 25}', '{"sizes": [1, 5], "amount": 25}', "/sizes/1", "7"),
    (REPORT, '{"urgent": true}', '{"urgent": true, "amount": 25}', "/amount", "}"),
    (REPORT, "[{", '{"amount": 25}', "", "["),
    (PROPERTIES["amount"], "250", "25", "", "250"),
    (PROPERTIES["amount"], "250", "25\n", "", "250"),
    (PROPERTIES["amount"], "25,000", "25", "", "25,"),
    (PROPERTIES["amount"], "7", "70", "", "7"),
    (PROPERTIES["amount"], "-25", "25", "", "-"),
    ({"enum": [1, 2]}, "10", "1", "", "10"),
    ({"enum": [1, 2]}, "\n3", "\n2", "", "3"),
    (PROPERTIES["file"], '"report_draft.txt"', '"report_final.txt"', "", "report_d"),
    ({"const": True}, "false", "true", "", "false"),
    (PROPERTIES["sizes"], "[7, 1]", "[5, 1]", "/0", "7"),
]


@pytest.fixture(scope="module", params=["hermes", "llama3"])
def answering(request, tiny_tokenizer):
    """In the second format a call begins like an answer."""
    with warnings.catch_warnings(action="ignore"):
        return md.compile(TOOLS, tiny_tokenizer, format=request.param)


@pytest.mark.parametrize(("schema", "wanted", "written", "path", "text"), BENT_ANSWERS)
def test_a_changed_answer_is_named(answering, schema, wanted, written, path, text):
    for choice in (md.answer(schema), md.auto(answer=schema)):
        reply = watched(answering, wanted, written, choice)
        assert (reply.value, places(reply.steered)) == (json.loads(written), [(path, text)])


@pytest.mark.parametrize(
    ("schema", "wanted", "written"),
    [
        (REPORT, '```json\n{"amount": 25}', '{"amount": 25}'),
        (REPORT, "Sure: 25", '{"amount": 25}'),
        (REPORT, '{"amount": 25}Done.', '{"amount": 25}'),
        (PROPERTIES["sizes"], "1, 2", "[1, 2]"),
        ({"type": "boolean"}, "false.", "false"),
    ],
)
def test_the_form_of_an_answer_is_no_meaning(guide, schema, wanted, written):
    thought = "<think>\nhm\n</think>\n\n"
    assert watched(guide, thought + wanted, thought + written, md.answer(schema)).steered == []


@pytest.mark.parametrize(("written", "found"), [("false", []), ("true", [("", "False")])])
def test_another_spelling_counts_for_what_was_written(written, found):
    spellings = [*(bytes([byte]) for byte in range(256)), b"False", b"True", b"false", b"true", b""]
    guide = md.compile([], md.Vocabulary(spellings, control=[260], end_ids=[260]), format="hermes")
    processor, scores = guide.processor(md.answer(bool), watch=True), torch.zeros(1, guide.vocab_size)
    scores[0, 256:258] = torch.tensor([20, 18])
    processor(torch.tensor([[65]]), scores)
    assert places(processor.replies([[65, spellings.index(written.encode())]])[0].steered) == found


def test_an_answer_says_when_the_model_wanted_a_call(guide):
    reply = watched(guide, call_text("order", **A1), '{"amount": 25}', md.answer(REPORT))
    assert places(reply.steered) == [("", "<tool_call>")] and reply.steering > 0.99


def test_a_call_beside_an_answer_that_begins_alike_has_its_own_places(syntax):
    format, guide = syntax
    turns = (turn_in(format, ("refund", {"code": "a", "amount": amount})) for amount in (250, 25))
    reply = watched(guide, *turns, md.auto(answer={}))
    assert (reply.steered, reply.steering) == ([], None)
    assert places(reply.refused[0].steered) == [("/amount", "250")] and reply.refused[0].steering < 0.01


def test_the_decoder_gives_a_typed_answer_with_its_steering(tiny_tokenizer, guide):
    decoder = Decoder(scripted_model(tiny_tokenizer, "[1, 2, 3]"), guide)
    choice = md.answer(tuple[Literal[1], Literal[2]], max_thinking=0)
    reply = decoder.generate(guide.prompt(MESSAGES), choice).reply
    assert (reply.value, places(reply.steered)[0]) == ((1, 2), ("", ","))
