"""`MaskedManager` in transformers' real scheduler, on a random model."""

import pytest
import torch
from support.hosts import TOOLS, chat, random_llama
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import RequestState

import maskdecode as md
from maskdecode.hosts.continuous_batching import MaskedManager

LIMIT = 60


@pytest.fixture(scope="module")
def model(tiny_tokenizer):
    return random_llama(tiny_tokenizer)


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(TOOLS, tiny_tokenizer)


def manager_of(model, blocks=256, **generation):
    batching = ContinuousBatchingConfig(page_size=8, num_blocks=blocks, max_batch_tokens=32, safety_margin=0)
    ends = {"eos_token_id": model.config.eos_token_id}
    return MaskedManager(model, GenerationConfig(max_new_tokens=LIMIT, **ends, **generation), batching)


def outputs(manager, requests):
    """The new tokens of each sequence, by the id of its request."""
    for number, (prompt, guide, choice) in enumerate(requests):
        manager.add_request(prompt, request_id=str(number), guide=guide, choice=choice)
    manager.start()
    try:
        results = [
            manager.get_result(timeout=120) for _ in range(len(requests) * manager.num_return_sequences)
        ]
    finally:
        manager.stop()
    assert [result.error for result in results] == [None] * len(results)
    return {result.request_id: result.generated_tokens for result in results}


def generated(model, prompt, guide, choice):
    mask = (
        {"logits_processor": [guide.processor(choice)], "eos_token_id": guide.eos_token_ids} if guide else {}
    )
    return model.generate(torch.tensor([prompt]), max_new_tokens=LIMIT, **mask)[0, len(prompt) :].tolist()


@pytest.fixture
def restarts(monkeypatch):
    """The requests that went back to the queue with some output."""
    seen, restart = [], RequestState.create_equivalent_initial_request

    def recording(state):
        seen.extend([state.request_id] * bool(state.generated_tokens))
        return restart(state)

    monkeypatch.setattr(RequestState, "create_equivalent_initial_request", recording)
    return seen


def test_each_request_gets_what_generate_writes_even_if_preempted(model, guide, restarts):
    other = md.compile(TOOLS[2:], guide.tokenizer)
    requests = [
        (chat(guide, "a"), guide, md.required(max_calls=1, max_thinking=0)),
        (chat(guide, "b", "<tool_call>\n"), guide, md.specified("browser_*")),
        (chat(guide, "c"), other, md.required(max_thinking=3)),
        (chat(guide, "d"), None, None),
        (chat(guide, "e"), guide, md.none()),
    ]
    expected = {str(number): generated(model, *request) for number, request in enumerate(requests)}
    assert outputs(manager_of(model, blocks=20), requests) == expected
    assert set(restarts) - {"3"}, "no masked request was preempted"


@pytest.mark.parametrize("blocks", [256, 16])
def test_forks_go_their_own_valid_ways_and_truncation_follows_the_mask(model, guide, blocks):
    choice, prompt = md.required(max_calls=1, max_thinking=0), chat(guide, "a")
    torch.manual_seed(0)
    manager = manager_of(model, blocks, do_sample=True, num_return_sequences=4, temperature=3.0, top_k=3)
    turns = outputs(manager, [(prompt, guide, choice)]).values()
    assert len(set(map(tuple, turns))) > 1
    for turn in turns:
        assert all(map(guide.matcher(choice, after=prompt).accept, turn))


def test_a_request_finishes_in_time_and_gets_the_report_of_generate(model, guide):
    choice, prompt = md.specified("browser_open", max_thinking=0), chat(guide, "a")
    processor = guide.processor(choice, finish_within=LIMIT)
    options = {"max_new_tokens": LIMIT, "eos_token_id": guide.eos_token_ids, "logits_processor": [processor]}
    (expected,) = processor.replies(model.generate(torch.tensor([prompt]), **options))
    manager = manager_of(model)
    manager.add_request(prompt, guide=guide, choice=choice, finish_within=LIMIT)
    manager.start()
    try:
        (reply,) = manager.replies([manager.get_result(timeout=120)])
    finally:
        manager.stop()
    assert not reply.truncated and reply.calls + reply.refused
    for found, wanted in ((reply.calls, expected.calls), (reply.refused, expected.refused)):
        assert [(call.arguments, call.errors) for call in found] == [
            (call.arguments, call.errors) for call in wanted
        ]
    with pytest.raises(md.MaskError, match="decoded with a guide"):
        manager.replies([None])


def test_a_ban_on_all_that_is_legal_is_overruled(model, guide):
    choice, prompt = md.specified("browser_close", max_calls=1, max_thinking=0), chat(guide, "a")
    manager = manager_of(model, suppress_tokens=list(range(model.config.vocab_size)))
    with pytest.warns(md.MaskdecodeWarning, match="banned every legal token"):
        (turn,) = outputs(manager, [(prompt, guide, choice)]).values()
    assert all(map(guide.matcher(choice, after=prompt).accept, turn))


def test_what_cannot_be_masked_is_refused_at_once(model, guide):
    for setting in ({"use_async_batching": True}, {"use_cuda_graph": (False, True)}):
        with pytest.raises(md.MaskdecodeError, match=f"Set {next(iter(setting))}=False"):
            MaskedManager(model, continuous_batching_config=ContinuousBatchingConfig(**setting))
    manager, prompt = manager_of(model), chat(guide, "a")
    wider = md.compile(TOOLS, guide.tokenizer, vocab_size=999)
    for options, message in [
        ({"guide": guide, "choice": md.specified("absent")}, "absent"),
        ({"choice": md.required()}, "Pass guide="),
        ({"guide": TOOLS}, "not a guide"),
        ({"guide": wider}, "guide has 999"),
    ]:
        with pytest.raises(md.MaskdecodeError, match=message):
            manager.add_requests([prompt], **options)
    assert manager.input_queue.empty()
