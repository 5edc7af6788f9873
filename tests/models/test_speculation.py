"""Drafts change nothing but time, in `Decoder` and in `generate`."""

from collections import Counter

import pytest
import torch
from support.agent_models import call_text, random_model, record_inputs, scripted_model, tool
from transformers import DynamicCache, StoppingCriteria

import maskdecode as md
from maskdecode.agent import Decoder

TOOLS = [tool("lamp", room={"enum": ["hall", "hallway", "kitchen"]}), tool("note", text={"type": "string"})]
CHOICE = md.required(max_calls=2, max_thinking=0)
NOTE = call_text("note", text="Buy oat milk")


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(TOOLS, tiny_tokenizer)


@pytest.fixture(scope="module")
def prompt(guide):
    return guide.prompt([{"role": "user", "content": "Note 'Buy oat milk', and light the hall."}])


def leaning(tokenizer, strength=5, **config):
    """A random model that often, but not always, follows each token of a call with the usual next one."""
    model, ids = random_model(tokenizer, **config), tokenizer.encode(NOTE + call_text("lamp", room="hall"))
    bias = torch.zeros(model.config.vocab_size, model.config.vocab_size)
    bias[ids[:-1], ids[1:]] = strength

    def lean(module, args, kwargs, output):
        output.logits += bias[kwargs["input_ids"][:, -output.logits.shape[1] :]]

    model.register_forward_hook(lean, with_kwargs=True)
    return model


def generate(model, guide, prompt, *, choice=CHOICE, processors=(), **options):
    torch.manual_seed(3)
    processor, ids = (
        guide.processor(choice),
        torch.tensor(prompt if isinstance(prompt[0], list) else [prompt]),
    )
    options = {"max_new_tokens": 70, "eos_token_id": guide.eos_token_ids, "pad_token_id": 0} | options
    output = model.generate(ids, logits_processor=[*processors, processor], **options)
    return output, processor.replies(output)


def report(reply):
    calls = [(call.name, call.arguments, call.errors) for call in reply.calls + reply.refused]
    return calls, [entry.path for call in reply.calls + reply.refused for entry in call.steered]


SETTINGS = [{}, {"do_sample": True, "top_k": 9}, {"repetition_penalty": 1.3, "no_repeat_ngram_size": 6}]
CACHES = [{}, {"architecture": "mistral", "sliding_window": 6}]


@pytest.mark.parametrize("config", CACHES)
@pytest.mark.parametrize("settings", SETTINGS)
def test_the_decoder_writes_the_same_turn(tiny_tokenizer, guide, prompt, settings, config):
    model = leaning(tiny_tokenizer, **config)
    plain, drafted = (
        Decoder(model, guide, jump_forward=jumps, seed=1, **settings).generate(
            prompt, CHOICE, max_new_tokens=70
        )
        for jumps in (False, True)
    )
    assert (drafted.ids, report(drafted.reply)) == (plain.ids, report(plain.reply))
    assert drafted.passes < plain.passes == len(plain.ids)


@pytest.mark.parametrize("config", CACHES)
@pytest.mark.parametrize("settings", SETTINGS)
def test_speculate_returns_what_generate_does(tiny_tokenizer, guide, prompt, settings, config):
    model = leaning(tiny_tokenizer, **config)
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True} | settings
    mask = torch.tensor([[0, 0] + [1] * len(prompt)])
    plain, (expected,) = generate(model, guide, [0, 0, *prompt], attention_mask=mask, **options)
    passes = record_inputs(model)
    ours, (reply,) = generate(
        model, guide, [0, 0, *prompt], attention_mask=mask, custom_generate=md.speculate, **options
    )
    assert (ours.sequences.tolist(), report(reply)) == (plain.sequences.tolist(), report(expected))
    torch.testing.assert_close((ours.scores, ours.logits), (plain.scores, plain.logits), atol=1e-3, rtol=0)
    assert len(passes) < len(ours.scores)
    assert list(ours.values())[-1].get_seq_length() == ours.sequences.shape[1] - 1


def test_sampling_draws_from_the_same_distribution(tiny_tokenizer, guide):
    model, draws = leaning(tiny_tokenizer, 0.5, num_hidden_layers=1, initializer_range=0.01), 150
    choice = md.answer({"enum": ["hall", "hallway", "kitchen"]}, max_thinking=0)
    prompt = tiny_tokenizer.encode('hall<|im_start|>assistant\n"')
    counts = []
    for jumps in (False, True):  # with other seeds, so that only the distributions can agree
        decoder = Decoder(model, guide, jump_forward=jumps, do_sample=True, top_k=None, seed=int(jumps))
        counts.append(
            Counter(decoder.generate(prompt, choice, max_new_tokens=5).reply.text[:6] for _ in range(draws))
        )
    assert decoder.stats.forced > draws
    plain, drafted = counts
    common = [text for text in plain | drafted if plain[text] + drafted[text] >= 10]
    chi_square = sum((plain[text] - drafted[text]) ** 2 / (plain[text] + drafted[text]) for text in common)
    assert len(common) >= 2 and chi_square < 2 * len(common) + 9  # beyond the 99th percentile


def test_a_call_that_the_question_spells_out_takes_a_few_passes(tiny_tokenizer, guide, prompt):
    turn = Decoder(scripted_model(tiny_tokenizer, NOTE), guide).generate(prompt, md.required(max_calls=1))
    assert turn.reply.calls[0].arguments == {"text": "Buy oat milk"} and turn.passes <= len(turn.ids) / 5


class Recorder:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


class AtQuote(StoppingCriteria):
    def __call__(self, ids, scores, **options):
        return ids[:, -1] == ord("B")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stopping_criteria": [AtQuote()]},
        {"max_new_tokens": 5},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
        {"output_hidden_states": True},
    ],
)
def test_a_streamer_and_the_criteria_see_each_token_in_turn(tiny_tokenizer, guide, prompt, options):
    model, streamers = leaning(tiny_tokenizer, 9), (Recorder(), Recorder())
    generate(model, guide, prompt, streamer=streamers[0], **options)
    generate(model, guide, prompt, streamer=streamers[1], custom_generate=md.speculate, **options)
    assert streamers[0].seen == streamers[1].seen and streamers[1].seen[-1] == "end"


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}])
def test_what_it_cannot_speed_up_is_decoded_as_usual(tiny_tokenizer, guide, prompt, options):
    model, options = leaning(tiny_tokenizer), options | {"max_new_tokens": 12}
    ours, _ = generate(model, guide, prompt, custom_generate=md.speculate, **options)
    assert torch.equal(ours, generate(model, guide, prompt, **options)[0])


def test_a_cache_that_was_passed_in_goes_on(tiny_tokenizer, guide, prompt):
    model, cache = leaning(tiny_tokenizer), DynamicCache()
    model(input_ids=torch.tensor([prompt[:-9]]), cache=cache)
    ours, _ = generate(model, guide, prompt, cache=cache, custom_generate=md.speculate)
    assert torch.equal(ours, generate(model, guide, prompt)[0])
    assert cache.get_seq_length() == ours.shape[1] - 1


def test_no_option_is_dropped_in_silence(tiny_tokenizer, guide, prompt):
    model = leaning(tiny_tokenizer)
    for options, message in [
        ({"assistant_model": random_model(tiny_tokenizer)}, "assistant_model"),
        ({"prompt_lookup_num_tokens": 3}, "prompt_lookup_num_tokens"),
        ({"num_beams": 2, "streamer": Recorder()}, "streamer"),
        ({"stop_strings": "a", "tokenizer": tiny_tokenizer}, "stop strings"),
    ]:
        with pytest.raises(ValueError, match=message):
            generate(model, guide, prompt, custom_generate=md.speculate, **options)
    with pytest.raises(md.MaskdecodeError, match="drafts from a mask"):
        model.generate(torch.tensor([prompt]), max_new_tokens=3, custom_generate=md.speculate)


def test_a_turn_that_is_continued_keeps_its_refusals(tiny_tokenizer, guide, prompt):
    model = scripted_model(tiny_tokenizer, call_text("lamp", room="garden"))
    replies = []
    for options in ({}, {"custom_generate": md.speculate}):
        processor, ids = guide.processor(md.required(max_calls=1)), torch.tensor([prompt])
        whole = model.generate(ids, logits_processor=[processor], max_new_tokens=99)
        for count in (whole.shape[1] - len(prompt) - 3, 9):
            ids = model.generate(ids, logits_processor=[processor], max_new_tokens=count, **options)
        replies += processor.replies(ids)
    assert report(replies[0]) == report(replies[1]) and replies[1].refused and not replies[1].calls


def test_a_model_that_prepares_its_own_inputs_is_decoded_as_usual(tiny_tokenizer, guide, prompt):
    model, prepared = leaning(tiny_tokenizer), []
    usual = model.prepare_inputs_for_generation

    def prepare(input_ids, **inputs):
        prepared.append(input_ids.shape[1])
        return usual(input_ids, **inputs)

    model.prepare_inputs_for_generation = prepare
    generate(model, guide, prompt, custom_generate=md.speculate, max_new_tokens=5)
    assert prepared == list(range(len(prompt), len(prompt) + 5))


def test_a_cache_may_come_with_only_the_new_ids(tiny_tokenizer, guide, prompt):
    model, outputs = leaning(tiny_tokenizer), []
    for options in ({}, {"custom_generate": md.speculate}):
        cache, mask = DynamicCache(), torch.ones(1, len(prompt), dtype=torch.int64)
        model(input_ids=torch.tensor([prompt[:9]]), cache=cache)
        outputs.append(generate(model, guide, prompt[9:], cache=cache, attention_mask=mask, **options)[0])
    assert torch.equal(*outputs)


def test_an_interrupt_leaves_no_draft_in_the_callers_cache(tiny_tokenizer, guide, prompt):
    class Interrupt(StoppingCriteria):
        def __call__(self, ids, scores, **options):
            raise InterruptedError

    model, cache = leaning(tiny_tokenizer), DynamicCache()
    with pytest.raises(InterruptedError):
        generate(
            model, guide, prompt, cache=cache, stopping_criteria=[Interrupt()], custom_generate=md.speculate
        )
    assert cache.get_seq_length() == len(prompt)
