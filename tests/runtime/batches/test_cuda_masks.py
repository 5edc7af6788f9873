"""The CUDA kernels give the CPU's masks: simulated on a tiny vocabulary, and on a GPU on real ones too."""

import json
import random

import pytest
import torch
from support.cuda import Twins, device, needs_gpu  # noqa: F401
from support.samples import (
    CALLS,
    FORMATS,
    INTEGER,
    OPEN_CALLS,
    OPEN_SCHEMAS,
    SCHEMAS,
    STRING,
    array,
    record,
    tools_of,
    written,
)
from support.schemas import compile_quietly
from support.tiny import CONTROL, PIECES, build_tiny_tokenizer
from support.walks import encode, random_walk

import maskdecode as md
from maskdecode.runtime.batches import cuda_batch

# ruff: noqa: F811

GUARDED = {
    "book": record(
        {
            "code": {"type": "string", "pattern": "^[a-c]+-[0-9]{2}$"},
            "day": {"type": "string", "format": "date"},
            "seats": {"type": "integer", "multipleOf": 7},
            "note": {"type": "string", "maxLength": 200},
        },
        dependentRequired={"code": ["day"]},
    )
}
BOOKING = ("book", {"code": "ab-10", "day": "2024-02-29", "seats": 105, "note": "a the b"})
CATALOG = tools_of(SCHEMAS | OPEN_SCHEMAS | GUARDED)
CHOICES = [md.required(), md.auto(max_thinking=5), md.specified("browser_*", "store", max_calls=2), md.none()]


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(CATALOG, tiny_tokenizer)


def compare_from(twins, turn, first, end):
    """Compares the masks of one row around `turn[first:end]`, which spares the simulator the rest."""
    twins.both("reset", 0, output=turn[:first])
    twins.replay([turn[first:end]])


@pytest.mark.parametrize("call", [*CALLS, *OPEN_CALLS, BOOKING], ids=lambda call: ascii(call[0]))
def test_cuda_masks_the_arguments_of_every_kind_of_schema(guide, device, call):
    turn = encode(guide, written("hermes", [call]))
    twins = Twins(guide, [md.required()], device)
    compare_from(twins, turn, turn.index(*encode(guide, "arguments")), len(turn))
    assert not twins.cuda.failed.any()


@pytest.mark.parametrize("format", FORMATS)
def test_cuda_masks_a_whole_turn_in_every_format(tiny_tokenizer, device, format):
    guide = compile_quietly(CATALOG, tiny_tokenizer, format=format, key_order="declared")
    text = written(format, [("get_file", {"path": "é", "paths": []})])
    twins = Twins(guide, [md.required()], device)
    twins.replay([[*encode(guide, text), guide.eos_token_ids[0]]])
    assert twins.cuda.finished.all()


def test_cuda_counts_thinking_and_keeps_prose_free_of_calls(guide, device):
    twins = Twins(guide, [md.auto(max_thinking=2), md.none()], device)
    twins.replay([encode(guide, "<think>ab</think>\n\nHi"), encode(guide, ["a<", "tool", "_call", ">"])])
    assert twins.cuda.failed.tolist() == [False, True]


def test_cuda_gives_the_verdicts_of_the_table_of_cases(data, device):
    tokenizer = build_tiny_tokenizer(control=["<|fim_pad|>", *CONTROL])
    for line in (data / "cases.jsonl").read_bytes().splitlines():
        case = json.loads(line)
        guide = compile_quietly(case["tools"], tokenizer)
        choice = md.specified(*case["allowed"]) if case["allowed"] else getattr(md, case["mode"])()
        twins = Twins(guide, [choice], device)
        for text in case["accept"] + case["reject"]:
            pieces = [*([text] if isinstance(text, str) else text), tokenizer.eos_token]
            turn = [token for piece in pieces for token in tokenizer.encode(piece)]
            matcher = guide.matcher(choice)
            verdict = next((at for at, token in enumerate(turn) if not matcher.accept(token)), len(turn) - 1)
            compare_from(twins, turn, 0 if device.type == "cuda" else verdict, verdict + 1)
            assert twins.cuda.finished[0] == (text in case["accept"]), (case["kind"], text)


def test_cuda_never_serves_one_choice_the_mask_of_another(device):
    """The tiny vocabulary has no token that runs from the markup into a name, so this one is given some."""
    guide = md.compile(CATALOG, build_tiny_tokenizer([*PIECES, b'"get', b'"tree']))
    choices = [md.specified("get*"), md.specified("tree"), md.specified("get")]
    twins = Twins(guide, choices[:1], device)
    before = encode(guide, ['<tool_call>\n{"name":', " "])
    for choice in choices * 2:
        twins.both("reset", 0, choice, output=before)
        twins.replay([encode(guide, ['"', "get"])])


def test_cuda_tries_tokens_that_open_and_close_many_containers(device):
    nested = [b"[" * 12, b"[" * 70, b"]" * 12, b'[{"a":[{"b":[{"c":[{"d":']
    guide = md.compile(CATALOG, build_tiny_tokenizer([*PIECES, *nested]))
    start = encode(guide, '<tool_call>\n{"name": "store", "arguments": {"value": ')
    deeper, _, shallower, _ = range(256 + len(PIECES), 256 + len(PIECES) + len(nested))
    twins = Twins(guide, [md.required()], device)
    compare_from(twins, [*start, *[deeper] * 5, shallower, deeper, deeper], len(start), len(start) + 8)
    assert twins.cuda.failed.all()  # by the last token alone, which would pass the greatest depth


def test_cuda_masks_stay_right_while_rows_fight_over_a_tiny_cache(tiny_tokenizer, device, monkeypatch):
    monkeypatch.setattr(cuda_batch, "CACHED_MASKS", (4, 4))
    guide = md.compile(CATALOG, tiny_tokenizer)
    turn = encode(guide, written("hermes", [CALLS[1]]))
    lags = [0, 0, 1, 2, 2, 3] * (1 if device.type == "cpu" else 40)
    twins = Twins(guide, [md.required()] * len(lags), device)
    twins.replay([[-1] * lag + turn[: 9 if device.type == "cpu" else None] for lag in lags])


def test_cuda_takes_objects_with_many_keys_and_refuses_too_many(tiny_tokenizer, device):
    def guide_with(keys):
        parameters = record({f"k{key}": INTEGER for key in range(keys)} | {"last": array(STRING)})
        return md.compile(tools_of({"f": parameters}), tiny_tokenizer)

    guide = guide_with(1_000 if device.type == "cpu" else 2_500)
    turn = encode(guide, written("hermes", [("f", {"k999": 1, "last": ["a"]})]))
    compare_from(Twins(guide, [md.required()], device), turn, len(turn) - 12, len(turn) - 3)
    with pytest.raises(md.LimitError, match="shared memory"):
        guide_with(8_000).batch([md.required()], device="cuda")


@needs_gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("vocabulary", ["tiny", "qwen", "mistral"])
def test_cuda_follows_random_walks_on_a_gpu(request, vocabulary, format):
    guide = compile_quietly(CATALOG, request.getfixturevalue(f"{vocabulary}_tokenizer"), format=format)
    rng = random.Random(f"{vocabulary} {format}")
    choices = CHOICES * 6
    twins = Twins(guide, choices, torch.device("cuda", 0), dtype=rng.choice([torch.float32, torch.bfloat16]))
    scores = twins.scores()
    twins.scores = lambda count: scores.clone()
    twins.replay([random_walk(guide, choice, rng)[:120] for choice in choices])
    assert not twins.cuda.failed.any()
