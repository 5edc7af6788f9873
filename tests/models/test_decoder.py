import itertools

import pytest
import torch
from support.agent_models import call_text, random_model, record_inputs, scripted_model, tool

import maskdecode as md
from maskdecode.agent import Decoder
from maskdecode.models.backends.transformers.cache import CachedModel

TOOLS = [
    tool("delete_file", path={"type": "string"}),
    tool("delete_draft", path={"type": "string"}),
    tool("ping"),
]
DELETE = call_text("delete_file", path="a/long/way/down/to/the/file.txt")
ONE_CALL = md.required(max_calls=1)


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(TOOLS, tiny_tokenizer)


@pytest.fixture(scope="module")
def prompt(guide):
    return guide.prompt([{"role": "user", "content": "Go."}], md.auto())


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"repetition_penalty": 1.7, "no_repeat_ngram_size": 3, "min_new_tokens": 5},
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9},
    ],
)
@pytest.mark.parametrize("choice", [md.auto(), md.required()])
def test_without_jumps_it_writes_what_generate_writes(tiny_tokenizer, guide, prompt, choice, sampling):
    model = random_model(tiny_tokenizer)
    model.generation_config.update(eos_token_id=list(guide.eos_token_ids), **sampling)
    torch.manual_seed(1)
    expected = model.generate(
        torch.tensor([prompt]), logits_processor=[guide.processor(choice)], max_new_tokens=30
    )
    torch.manual_seed(1)
    turn = Decoder(model, guide, jump_forward=False).generate(prompt, choice, max_new_tokens=30)
    assert prompt + turn.ids == expected[0].tolist()
    assert (turn.forced, turn.passes) == (0, len(turn.ids))


def test_forced_tokens_are_spelt_as_the_tokenizer_spells_them_and_cost_no_pass(tiny_tokenizer, guide, prompt):
    model = scripted_model(tiny_tokenizer, DELETE)
    passes = record_inputs(model)
    turn = Decoder(model, guide).generate(prompt, ONE_CALL)
    assert turn.ids == tiny_tokenizer.encode(DELETE + "<|im_end|>")
    assert turn.forced > 10
    assert turn.forced + turn.sampled == len(turn.ids)
    assert len(passes) == turn.passes == turn.sampled
    assert (turn.reused, turn.prefilled) == (0, len(prompt))


def test_sampling_settings_and_the_seed_apply_between_jumps(tiny_tokenizer, guide, prompt):
    model = random_model(tiny_tokenizer)

    def written(seed, **sampling):
        decoder = Decoder(model, guide, seed=seed, do_sample=True)
        return decoder.generate(prompt, md.specified("delete_*"), max_new_tokens=45, **sampling).ids

    assert written(1) == written(1) != written(2)
    assert written(1, top_k=1) == written(2, do_sample=False)


def test_the_constraint_outranks_a_ban_on_every_legal_token(tiny_tokenizer, guide, prompt):
    decoder = Decoder(random_model(tiny_tokenizer), guide, suppress_tokens=list(range(len(tiny_tokenizer))))
    with pytest.warns(md.MaskdecodeWarning, match="banned every legal token"):
        assert not decoder.generate(prompt, ONE_CALL, max_new_tokens=60, finish=True).reply.calls[0].errors


@pytest.mark.parametrize("config", [{}, {"architecture": "mistral", "sliding_window": 4}])
def test_the_cache_follows_any_edit_and_survives_an_interrupt(tiny_tokenizer, config):
    model = random_model(tiny_tokenizer, **config)
    cached = CachedModel(model)

    def check(ids):
        kept = cached.rewind(ids[:-1])
        torch.testing.assert_close(cached.feed(ids[kept:])[0], model(torch.tensor([ids])).logits[0, -1])
        return kept

    def interrupt(*_):
        raise KeyboardInterrupt

    assert [check([*range(10)]), check([*range(14)])] == [0, 10]
    assert check([*range(8), 50, 51]) == (0 if config else 8)
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        cached.feed([60, 61])
    assert check([*range(8), 50, 51, 70]) == (0 if config else 10)
    assert check([99]) == 0


@pytest.mark.parametrize("successes", range(4))
def test_a_cache_that_was_interrupted_between_its_keys_and_values_is_mended(tiny_tokenizer, successes):
    class InterruptWhileGrowing(torch.overrides.TorchFunctionMode):
        left = successes

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.cat and kwargs == {"dim": -2}:
                self.left -= 1
                if self.left < 0:
                    raise KeyboardInterrupt
            return function(*args, **kwargs or {})

    model = random_model(tiny_tokenizer)
    cached, ids = CachedModel(model), [*range(10)]
    cached.feed(ids[:8])
    with InterruptWhileGrowing(), pytest.raises(KeyboardInterrupt):
        cached.feed([60, 61])
    assert cached.rewind(ids[:-1]) == 8
    torch.testing.assert_close(cached.feed(ids[8:])[0], model(torch.tensor([ids])).logits[0, -1])


def test_text_streams_in_whole_characters_and_without_markup(tiny_tokenizer, guide, prompt):
    model = scripted_model(tiny_tokenizer, "<think>\nhm\n</think>\n\nCafé <b> time.\n" + call_text("ping"))
    passes, pieces = record_inputs(model), []
    decoder = Decoder(model, guide)
    turn = decoder.generate(prompt, md.auto(), on_text=lambda text: pieces.append((text, len(passes))))
    assert "".join(text for text, _ in pieces) == turn.reply.text == "Café <b> time."
    assert pieces[0][1] < pieces[-1][1] < len(passes)
    assert list(itertools.chain(*decoder.stream(prompt, md.auto()))) == turn.ids


@pytest.mark.parametrize("jump_forward", [True, False])
def test_steering_shows_a_wanted_tool_turned_into_an_allowed_one(tiny_tokenizer, guide, prompt, jump_forward):
    decoder = Decoder(scripted_model(tiny_tokenizer, DELETE), guide, jump_forward=jump_forward)
    free, steered = (
        decoder.generate(prompt, choice, max_new_tokens=80, finish=True).reply.calls[0]
        for choice in (ONE_CALL, md.specified("delete_draft", max_calls=1, steer=True))
    )
    assert (free.name, steered.name) == ("delete_file", "delete_draft")
    assert free.steering < 0.01
    assert steered.steering > 0.99


def test_steering_is_the_probability_that_the_name_lost(tiny_tokenizer, guide, prompt):
    model = scripted_model(tiny_tokenizer, call_text("ping") + "\n" + DELETE)
    model.register_forward_hook(lambda module, args, output: setattr(output, "logits", output.logits * 0.3))
    turn = Decoder(model, guide).generate(prompt, md.required())
    ids, kept = prompt + turn.ids, []
    logits = model(input_ids=torch.tensor([ids]), logits_to_keep=len(turn.ids) + 1).logits[0].detach()
    matcher, bitmask, part = (
        guide.matcher(md.required()),
        torch.zeros(1, -(-guide.vocab_size // 32)).int(),
        "",
    )
    for row, token in zip(logits, turn.ids, strict=False):
        if matcher.part == "name":
            matcher.fill(bitmask[0])
            legal = [t for t in range(guide.vocab_size) if bitmask[0, t // 32] >> t % 32 & 1]
            kept += [1.0] * (part != "name")
            kept[-1] *= float(row.softmax(-1)[legal].sum())
        part = matcher.part
        matcher.accept(token)
    assert len(kept) == 2
    assert all(0.01 < share < 0.99 for share in kept)
    assert [1 - call.steering for call in turn.reply.calls] == pytest.approx(kept, rel=1e-3)


def test_every_budget_gives_a_valid_call_or_a_refusal_before_any_pass(tiny_tokenizer, guide, prompt):
    model = scripted_model(tiny_tokenizer, DELETE)
    passes, decoder = record_inputs(model), Decoder(model, guide)
    choice, fitting = md.specified("delete_file"), []
    for budget in range(1, 81):
        try:
            turn = decoder.generate(prompt, choice, max_new_tokens=budget, finish=True)
        except md.BudgetError:
            assert not passes
            continue
        fitting.append(budget)
        (call,) = guide.parse(prompt + turn.ids).calls
        assert len(turn.ids) <= budget
        assert turn.ids[-1] in guide.eos_token_ids
        assert not call.errors
        assert turn.reply.calls[0].cut_short or call.arguments["path"].endswith("file.txt")
    assert fitting == list(range(fitting[0], 81))
    assert not turn.reply.calls[0].cut_short


def test_running_out_of_tokens_is_reported(tiny_tokenizer, guide, prompt):
    decoder = Decoder(scripted_model(tiny_tokenizer, DELETE), guide)
    for budget in (2, 30):
        turn = decoder.generate(prompt, ONE_CALL, max_new_tokens=budget)
        assert (len(turn.ids), turn.reply.truncated, turn.stopped_in_call) == (budget, True, True)
    decoder = Decoder(scripted_model(tiny_tokenizer, "A long answer in words."), guide)
    for finish in (False, True):
        turn = decoder.generate(prompt, md.auto(), max_new_tokens=5, finish=finish)
        assert (len(turn.ids), turn.reply.truncated, turn.stopped_in_call) == (5, True, False)


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([], {}, "at least one id"),
        ([10**6], {}, "own tokenizer"),
        ("Go.", {}, "flat list"),
        ([1], {"max_new_tokens": 0}, "max_new_tokens"),
        ([1], {"temprature": 1}, "Unknown option 'temprature'"),
        ([1], {"max_length": 9}, "Pass max_new_tokens"),
        ([1], {"do_sample": True, "temperature": 0}, "temperature"),
        ([1], {"generation_config": None}, "as keywords"),
        ([1], {"on_text": True}, "must be a function"),
        ([1], {"num_beams": 2}, "num_beams=1"),
    ],
)
def test_bad_input_is_refused(tiny_tokenizer, guide, ids, options, message):
    with pytest.raises(md.MaskdecodeError, match=message):
        Decoder(random_model(tiny_tokenizer), guide).generate(ids, md.auto(), **options)


def test_two_streams_cannot_share_one_cache(tiny_tokenizer, guide, prompt):
    decoder = Decoder(scripted_model(tiny_tokenizer, "Some words."), guide)
    first, second = decoder.stream(prompt, md.none()), decoder.stream(prompt, md.none())
    next(first), next(second)
    with pytest.raises(md.MaskdecodeError, match="one decoder per stream"):
        next(first)


def test_an_end_token_that_only_the_model_knows_ends_the_turn(tiny_tokenizer, prompt):
    own, other = tiny_tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    model = scripted_model(tiny_tokenizer, "Done.")
    model.generation_config.eos_token_id = own
    turn = Decoder(model, md.compile(TOOLS, tiny_tokenizer, eos_token_ids=other)).generate(prompt, md.auto())
    assert (turn.reply.text, turn.reply.truncated, turn.ids[-1]) == ("Done.", False, other)
