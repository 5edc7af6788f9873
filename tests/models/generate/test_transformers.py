import random
import warnings

import numpy as np
import pytest
import torch
from support.hosts import STRATEGIES, TOOLS, chat, encode, finite, left_padded, legal_after, random_llama
from support.tiny import build_tiny_tokenizer

import maskdecode as md
from maskdecode.models.backends.transformers.beam_tracker import WINDOW, BeamTracker

ONE = {"max_calls": 1, "max_thinking": 0}
BROWSER, FILE = md.specified("browser_*", **ONE), md.specified("get_file", **ONE)
NOTE = {"name": "note", "parameters": {"properties": {"a": {"type": "string"}, "b": {"type": "string"}}}}


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile([*TOOLS, NOTE], tiny_tokenizer, eos_token_ids=tiny_tokenizer.eos_token_id)


@pytest.fixture(scope="module")
def model(tiny_tokenizer):
    return random_llama(tiny_tokenizer)


def masks(processor, guide, *rows):
    return [finite(row) for row in processor(torch.tensor(rows), torch.zeros(len(rows), guide.vocab_size))]


def generate(model, guide, processor, prompts, choices, *, embeds=False, **options):
    """Runs `generate`, comparing every mask with a new matcher's. Returns each row's prompt and output."""
    ids = left_padded(guide, prompts)
    start = 0 if embeds else ids.shape[1]
    lengths = []

    def checked(input_ids, scores):
        before = scores.clone()
        masked = processor(input_ids, scores)
        assert torch.equal(scores, before)
        for row, sequence in enumerate(input_ids.tolist()):
            choice = choices[row * len(choices) // len(input_ids)]
            has_ended = not set(guide.eos_token_ids).isdisjoint(sequence[start:])
            padding = {guide.tokenizer.pad_token_id} if has_ended else set()  # it keeps its score
            legal = legal_after(guide, choice, sequence[:start], sequence[start:])
            assert finite(masked[row]) - padding == legal - padding
        assert torch.equal(masked[masked.isfinite()], scores[masked.isfinite()])
        lengths.append(input_ids.shape[1])
        return masked

    torch.manual_seed(1)
    inputs = {"inputs_embeds": model.get_input_embeddings()(ids)} if embeds else {"input_ids": ids}
    mask = ids != guide.tokenizer.pad_token_id
    options = {"max_new_tokens": 120, **options}
    out = model.generate(**inputs, attention_mask=mask, logits_processor=[checked], **options)
    return out.tolist(), lengths


def called(guide, sequence):
    reply = guide.parse(sequence)
    assert not reply.truncated and not any(call.errors for call in reply.calls)
    (call,) = reply.calls
    return call.name


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_padded_batch_with_a_choice_per_prompt(model, guide, strategy):
    prompts = [chat(guide, "a longer question"), chat(guide, "b", turn="<tool_call>\n")]
    choices = [BROWSER, FILE]
    out, _ = generate(model, guide, guide.processor(choices), prompts, choices, **STRATEGIES[strategy])
    groups = [called(guide, row).split("_")[0] for row in out]
    assert groups == ["browser"] * (len(out) // 2) + ["get"] * (len(out) // 2)


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("drafter", ["assistant", "lookup"])
def test_drafts(model, guide, drafter, do_sample):
    if drafter == "assistant":
        assistant = random_llama(guide.tokenizer, seed=5)
        assistant.generation_config.update(assistant_confidence_threshold=0, num_assistant_tokens=6)
        options = {"assistant_model": assistant}
    else:
        options = {"prompt_lookup_num_tokens": 8}
    prompt = chat(guide, '<tool_call>\n{"name": "get_file", "arguments": {"path": "abcdef"}}\n</tool_call>')
    (out,), lengths = generate(
        model, guide, guide.processor(FILE), [prompt], [FILE], do_sample=do_sample, **options
    )
    assert called(guide, out) == "get_file"
    assert lengths != sorted(lengths)
    if not do_sample:
        assert [out] == generate(model, guide, guide.processor(FILE), [prompt], [FILE])[0]


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_inputs_embeds(model, guide, options):
    processor = guide.processor(FILE)
    for embeds in (True, True, False, True):
        (out,), _ = generate(model, guide, processor, [chat(guide, "a")], [FILE], embeds=embeds, **options)
        assert called(guide, out) == "get_file"


@pytest.mark.parametrize("template", [chat, encode], ids=["chat", "raw"])
@pytest.mark.parametrize("rows", [1, 2])
def test_reuse(model, guide, template, rows):
    processor = guide.processor(FILE)

    def run(prompt, **options):
        return generate(model, guide, processor, [prompt] * rows, [FILE], **options)[0][0]

    first = run(template(guide, "a"))
    assert run(template(guide, "a")) == first
    next_length = template(guide, "x" * (len(first) - len(template(guide, ""))))
    assert len(next_length) == len(first)
    second = run(next_length)
    third = run(second + template(guide, "again"))
    run(third + template(guide, "cut off"), max_new_tokens=4)
    run(template(guide, "a"))
    run(template(guide, "ab"))


def test_a_truncated_turn_goes_on(model, guide):
    processor = guide.processor(FILE)
    (whole,), _ = generate(model, guide, processor, [chat(guide, "a")], [FILE])
    part, _ = generate(model, guide, processor, [chat(guide, "a")], [FILE], max_new_tokens=9)
    for each in (processor, guide.processor(FILE)):
        assert generate(model, guide, each, part, [FILE])[0] == [whole]


def test_choices_stay_in_place_when_prompts_swap(guide):
    a, b = chat(guide, "a", '<tool_call>\n{"name": '), chat(guide, "b", '<tool_call>\n{"name": ')
    quote = encode(guide, '"')
    processor = guide.processor([BROWSER, FILE])
    masks(processor, guide, a, b)
    expected = [legal_after(guide, choice, a, quote) for choice in (BROWSER, FILE)]
    assert masks(processor, guide, b + quote, a + quote) == expected


def test_reset_makes_the_next_step_a_new_prompt(guide):
    processor, prompt = guide.processor(FILE), encode(guide, "a")
    start = masks(processor, guide, prompt)
    processor.reset()
    assert masks(processor, guide, prompt + encode(guide, "<")) == start


def test_beams_that_parted_before_the_window(guide):
    prompt, choice = chat(guide, "a"), md.specified("note")
    outputs = [encode(guide, f'<tool_call>\n{{"name": "note", "arguments": {{"{key}": "') for key in "aba"]
    outputs = [output + encode(guide, "x" * 3 * WINDOW + '", "') for output in outputs]
    processor, rng = guide.processor(choice), random.Random(0)
    for length in range(len(outputs[0]) + 1):
        rng.shuffle(outputs)
        found = masks(processor, guide, *(prompt + output[:length] for output in outputs))
        assert found == [legal_after(guide, choice, prompt, output[:length]) for output in outputs]
    assert len({frozenset(mask) for mask in found}) == 2


@pytest.mark.parametrize("template", [chat, encode], ids=["chat", "raw"])
@pytest.mark.parametrize("rows", [1, 2])
def test_jumps_of_any_length(guide, template, rows):
    prompt, choice = template(guide, "a"), md.specified("note")
    text = "".join(random.Random(0).choices("abcdefgh", k=200))
    output = encode(guide, f'<tool_call>\n{{"name": "note", "arguments": {{"a": "{text}"}}}}\n</tool_call>')
    processor, rng = guide.processor(choice), random.Random(1)
    lengths = [*range(len(output)), 3, 150, 149, 150, 0, *(rng.randrange(len(output)) for _ in range(20))]
    for length in lengths:
        expected = legal_after(guide, choice, prompt, output[:length])
        assert masks(processor, guide, *[prompt + output[:length]] * rows) == [expected] * rows


@pytest.mark.parametrize("template", [chat, encode], ids=["chat", "raw"])
def test_return_from_behind_a_rejected_draft(guide, template):
    prompt, processor = template(guide, "a"), guide.processor(FILE)
    draft, good = encode(guide, "<tool_call>\nwrong"), encode(guide, '<tool_call>\n{"name')
    for output in [*(draft[:n] for n in range(len(draft) + 1)), good[:3], good]:
        assert masks(processor, guide, prompt + output) == [legal_after(guide, FILE, prompt, output)]


def test_a_buffer_that_is_written_in_place(guide):
    processor = guide.processor(FILE)
    first, second = chat(guide, "aa", "<tool_call>"), chat(guide, "bbbb")
    buffer = torch.tensor([[*first, 0]])
    processor(buffer[:, :-1], torch.zeros(1, guide.vocab_size))
    buffer[0] = torch.tensor(second)
    assert finite(processor(buffer, torch.zeros(1, guide.vocab_size))[0]) == legal_after(
        guide, FILE, second, []
    )


def test_the_tracker_finds_every_parent_from_a_bounded_part():
    rng = random.Random(0)
    rows = [[rng.randrange(2) for _ in range(5)] + [7] * 200 for _ in range(6)]
    tracker = BeamTracker(np.array(rows), [0] * 6)
    for _ in range(600):
        order = rng.choices(range(6), k=6) if rng.random() < 0.05 else rng.sample(range(6), 6)
        following = [[*rows[parent], rng.randrange(2) if rng.random() < 0.03 else 7] for parent in order]
        parents, _ = tracker.follow(torch.tensor(following))
        assert [rows[parent] for parent in parents or range(6)] == [row[:-1] for row in following]
        assert len(tracker._known[0]) < WINDOW + 6
        rows = following


@pytest.mark.parametrize("rows", [1, 3])
def test_steps_and_drafts_read_only_the_end_of_a_long_sequence(guide, rows):
    """The rest is overwritten with ids that would be refused if they were read."""
    prompt, processor = chat(guide, "a" * 5_000), guide.processor(FILE)
    output = encode(guide, '<tool_call>\n{"name": "get_file", "arguments": {"path": "ab"}}')
    masks(processor, guide, *[prompt] * rows)
    hidden = [-5] * (len(prompt) - WINDOW) + prompt[-WINDOW:]
    for length in [*range(1, len(output)), *([4, 5, 2] if rows == 1 else [])]:
        expected = legal_after(guide, FILE, prompt, output[:length])
        assert masks(processor, guide, *[hidden + output[:length]] * rows) == [expected] * rows


def test_the_constraint_wins_over_min_new_tokens_with_one_warning(model, guide):
    ids = torch.tensor([chat(guide, "a"), chat(guide, "b")])
    processor = guide.processor([BROWSER, FILE])
    with pytest.warns(md.MaskdecodeWarning, match="min_new_tokens") as caught:
        out = model.generate(ids, logits_processor=[processor], min_new_tokens=150, max_new_tokens=150)
    assert sum(warning.category is md.MaskdecodeWarning for warning in caught) == 1
    assert called(guide, out[1]) == "get_file"


def test_an_end_id_on_which_generate_does_not_stop_still_ends_the_turn(model, tiny_tokenizer):
    guide, pad = md.compile(TOOLS, tiny_tokenizer), tiny_tokenizer.pad_token_id
    assert pad in guide.eos_token_ids
    ids = torch.tensor([chat(guide, "a")])
    (out,) = model.generate(
        ids, logits_processor=[guide.processor(FILE)], min_new_tokens=99, max_new_tokens=99
    )
    assert called(guide, out) == "get_file" and out[-3:].tolist() == [pad] * 3


def test_a_finished_row_whose_end_is_banned_is_no_conflict(guide):
    processor = guide.processor(md.none())
    prompt, scores = chat(guide, "a"), torch.zeros(1, guide.vocab_size)
    processor(torch.tensor([prompt]), scores)
    scores[0, list(guide.eos_token_ids)] = -torch.inf
    with warnings.catch_warnings(action="error"):
        masked = processor(torch.tensor([[*prompt, guide.tokenizer.eos_token_id]]), scores)
    assert finite(masked[0]) == set(guide.eos_token_ids)


def test_bad_choices_fail_when_the_processor_is_made(guide):
    for choice in ("requird", [], [FILE, md.specified("get_fil")]):
        with pytest.raises(md.ChoiceError):
            guide.processor(choice)


@pytest.mark.parametrize("questions", ["abc", "abcd"])
def test_too_few_choices(guide, questions):
    with pytest.raises(md.ChoiceError, match="one per prompt"):
        masks(guide.processor([BROWSER, FILE]), guide, *(chat(guide, each) for each in questions))


def test_a_prefill_that_the_choice_forbids_leaves_the_processor_usable(guide):
    processor, prompt = guide.processor(FILE), chat(guide, "a")
    masks(processor, guide, prompt)
    with pytest.raises(md.ChoiceError):
        masks(processor, guide, chat(guide, "a", '<tool_call>\n{"name": "browser_'))
    assert masks(processor, guide, prompt) == [legal_after(guide, FILE, prompt, [])]


def test_what_is_not_a_tensor_is_refused(guide):
    ids, scores = torch.tensor([chat(guide, "a")]), torch.zeros(1, guide.vocab_size)
    for given in ((ids.tolist(), scores), (ids, scores.numpy())):
        with pytest.raises(md.MaskError, match="torch tensors"):
            guide.processor(FILE)(*given)


def test_scores_of_the_wrong_shape(guide):
    ids = torch.tensor([chat(guide, "a")])
    for scores in (torch.zeros(guide.vocab_size), torch.zeros(2, guide.vocab_size), torch.zeros(1, 9)):
        with pytest.raises(md.MaskError):
            guide.processor(FILE)(ids, scores)


@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 6}], ids=["greedy", "lookup"])
def test_smollm2(smol_model, smol_tokenizer, options):
    guide = md.compile(TOOLS, smol_tokenizer)
    prompt = chat(guide, 'Reply with <tool_call>\n{"name": "browser_open", "arguments": {"tab": 2}}')
    (out,), _ = generate(smol_model, guide, guide.processor(BROWSER), [prompt], [BROWSER], **options)
    assert called(guide, out).startswith("browser_")


def test_the_padding_of_a_finished_row_has_a_finite_score():
    tokenizer = build_tiny_tokenizer(control=["<|pad|>", "<|im_start|>", "<|im_end|>"])
    guide, model = md.compile(TOOLS, tokenizer), random_llama(tokenizer)
    choices = [md.answer(bool, max_thinking=0), md.specified("browser_open", max_calls=1, max_thinking=0)]
    ids = torch.tensor([chat(guide, "a")] * 2)
    options = {"max_new_tokens": 40, "return_dict_in_generate": True, "output_scores": True}
    out = model.generate(ids, logits_processor=[guide.processor(choices)], **options)
    assert tokenizer.pad_token_id in out.sequences[0, ids.shape[1] :]
    assert model.compute_transition_scores(out.sequences, out.scores, normalize_logits=True).isfinite().all()
