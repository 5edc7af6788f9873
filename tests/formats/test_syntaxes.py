"""Each syntax of arguments: against the oracle, along random walks, under a budget, and on CUDA."""

import random
from itertools import chain, repeat

import pytest
import torch
from support.budgets import Finisher
from support.comparison import Comparison
from support.cuda import Twins, device  # noqa: F401
from support.samples import CALLS, OPEN_CALLS, OPEN_SCHEMAS, SCHEMAS, SYNTAXES, assert_stream_agrees, written
from support.tiny import CONTROL, PIECES, build_tiny_tokenizer
from support.walks import encode, random_walk, spell

import maskdecode as md

# ruff: noqa: F811

pytestmark = pytest.mark.filterwarnings("ignore::maskdecode.errors.MaskdecodeWarning")


@pytest.fixture(scope="module", params=SYNTAXES, ids=lambda format: format.name)
def comparison(request):
    """Its tokens are cut at random from real turns, so that many span several parts of a call."""
    format, rng = request.param, random.Random(0)
    text = written(format, CALLS + OPEN_CALLS).encode()
    pieces = {text[at : at + rng.randint(2, 12)] for at in rng.sample(range(len(text) - 12), 120)}
    pieces = sorted((pieces | set(PIECES)) - {tag.encode() for tag in format.tags})
    tokenizer = build_tiny_tokenizer(pieces, control=[*format.tags, *CONTROL], chat_template=None)
    return Comparison(tokenizer, format, SCHEMAS | OPEN_SCHEMAS)


def test_its_masks_are_the_oracles(comparison):
    comparison.choose(md.auto(max_thinking=2)).along_walks(2)
    comparison.along(written(comparison.guide.format, CALLS + OPEN_CALLS))
    comparison.choose(md.none()).along_walks(1)
    for name in ("browser_click", "union", "store"):
        comparison.choose(md.specified(name, max_calls=1), [name]).along_walks(1)


def test_its_turns_parse_back_and_forced_tokens_keep_to_them(comparison):
    guide, jumps = comparison.guide, 0
    text = written(guide.format, CALLS + OPEN_CALLS)
    ids = [*encode(guide, text), guide.eos_token_ids[0]]
    calls = assert_stream_agrees(guide, ids, 1).calls
    assert [(call.name, call.arguments, call.errors) for call in calls] == [
        (*c, []) for c in CALLS + OPEN_CALLS
    ]
    matcher = guide.matcher(md.required(max_thinking=0))
    for at, token in enumerate(ids):
        forced = spell(guide, matcher.forced())
        assert spell(guide, ids[at:]).startswith(forced), spell(guide, ids[:at])
        jumps += bool(forced)
        assert matcher.accept(token)
    assert jumps > 10


def test_walks_end_in_valid_calls(comparison):
    guide, rng, called = comparison.guide, random.Random(1), set()
    for choice in [md.required(), md.auto(max_thinking=3), md.specified("store", "count", max_calls=1)] * 8:
        ids = random_walk(guide, choice, rng)
        reply, turn = assert_stream_agrees(guide, ids, rng.choice([1, 5])), spell(guide, ids)
        assert not reply.truncated and (choice.mode == "auto" or (reply.calls and not reply.text)), turn
        assert all(call.name in guide.allowed(choice) and not call.errors for call in reply.calls), turn
        called.update(call.name for call in reply.calls)
    assert len(called) >= 5


def finished(guide, start, budget, wishes):
    """The turn of a model that goes on with `wishes`, and then wants only to end."""
    matcher, turn = guide.matcher(md.required(max_thinking=0)), list(start)
    assert all(map(matcher.accept, start))
    finisher = Finisher(matcher, budget)
    for wish in chain(wishes, repeat(guide.eos_token_ids[0])):
        scores = torch.full([guide.vocab_size], -torch.inf)
        scores[wish] = 0
        finisher.restrict(scores)
        turn.append(int(scores.argmax()))
        assert finisher.accept(turn[-1]) and len(turn) <= len(start) + budget
        if matcher.finished:
            return turn


def test_a_turn_ends_in_time_from_any_point(comparison):
    guide = comparison.guide
    ids = encode(guide, written(guide.format, CALLS[1:] + OPEN_CALLS))
    turns = [finished(guide, ids[:stop], 200, ()) for stop in range(0, len(ids), 29)]
    for turn in [*turns, finished(guide, ids[:20], 40, ids[20:60])]:
        reply = guide.parse(turn)
        assert reply.calls and not reply.truncated, spell(guide, turn)
        assert not any(call.errors for call in reply.calls), spell(guide, turn)


def test_cuda_gives_the_cpus_masks(comparison, device):
    guide = comparison.guide
    text = written(guide.format, [("store", {"value": [{"k": "é'"}, True]})])
    twins = Twins(guide, [md.required()], device)
    twins.replay([[*encode(guide, text), guide.eos_token_ids[0]]])
    assert twins.cuda.finished.all()
