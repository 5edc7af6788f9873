"""The CPU batch, against one matcher for each row."""

import random

import numpy as np
import pytest
import torch
from support.samples import OPEN_SCHEMAS, SCHEMAS, tools_of
from support.walks import encode, legal_tokens

import maskdecode as md
from maskdecode.runtime.batches import cpu_batch

WIDTH = 350
CHOICES = [
    md.required(),
    md.auto(max_thinking=3),
    md.specified("browser_*", max_calls=1),
    md.none(),
    "required",
]


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(tools_of(SCHEMAS | OPEN_SCHEMAS), tiny_tokenizer, vocab_size=WIDTH)


@pytest.fixture(params=["one thread", "three threads", "another device"])
def any_path(request, monkeypatch):
    if request.param == "three threads":
        monkeypatch.setattr(cpu_batch, "SCORES_PER_THREAD", 1)
        monkeypatch.setattr(cpu_batch, "thread_count", lambda: 3)
    elif request.param == "another device":
        monkeypatch.setattr(cpu_batch, "is_on_cpu", lambda logits: False)


def stepped(batch, tokens=None, count=None, **options):
    """Each row's legal tokens after a step."""
    logits = torch.ones(count or len(batch), WIDTH)
    batch.step(logits, tokens, **options)
    return [row.isfinite().nonzero()[:, 0].tolist() for row in logits]


@pytest.mark.usefixtures("any_path")
def test_rows_follow_their_matchers_through_resets_reorders_and_rollbacks(guide):
    rng, batch = random.Random(0), guide.batch(CHOICES, history=4)
    matchers, undoable = [guide.matcher(choice) for choice in CHOICES], [0] * len(CHOICES)
    legal = stepped(batch)
    for _ in range(400):
        roll, tokens = rng.random(), None
        if roll < 0.03:
            row, choice = rng.randrange(len(batch)), rng.choice(CHOICES)
            batch.reset(row, choice)
            matchers[row], undoable[row] = guide.matcher(choice), 0
        elif roll < 0.06:
            parents = rng.choices(range(len(batch)), k=len(batch))
            batch.reorder(torch.tensor(parents))
            matchers, undoable = [matchers[p].fork() for p in parents], [undoable[p] for p in parents]
        elif roll < 0.12:
            counts = [rng.randint(0, most) for most in undoable]
            batch.rollback(counts)
            for row, count in enumerate(counts):
                matchers[row].rollback(count)
                undoable[row] -= count
        else:
            tokens = [rng.choice(options) if rng.random() < 0.9 else -1 for options in legal]
            for row, token in enumerate(tokens):
                assert token == -1 or matchers[row].accept(token)
                undoable[row] = min(undoable[row] + (token != -1), 4)
        legal = stepped(batch, tokens)
        assert legal == [legal_tokens(matcher) for matcher in matchers]
        assert batch.finished.tolist() == [matcher.finished for matcher in matchers]
    assert not batch.failed.any() and not batch.overruled.any()


@pytest.mark.parametrize("token", [ord("x"), WIDTH - 1, WIDTH, -2, 2**40])
def test_an_illegal_token_fails_its_row_alone(guide, token):
    batch, (tag,) = guide.batch([md.required()] * 2), encode(guide, "<tool_call>")
    failed, fine = stepped(batch, [token, tag])
    assert batch.failed.tolist() == [True, False]
    assert failed == sorted(guide.eos_token_ids) and ord("\n") in fine
    batch.rollback([1, 0])
    assert stepped(batch, [tag, -1]) == [fine, fine] and not batch.failed.any()


def test_a_finished_row_ignores_its_padding(guide):
    batch = guide.batch([md.none()])
    stepped(batch, guide.eos_token_ids[:1])
    assert stepped(batch, [ord("x")]) == [sorted(guide.eos_token_ids)]
    assert batch.finished[0] and not batch.failed[0]


@pytest.mark.usefixtures("any_path")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_constraint_wins_when_every_legal_token_is_banned(guide, dtype):
    batch, legal = guide.batch([md.required()] * 2), legal_tokens(guide.matcher(md.required()))
    logits = torch.ones(2, WIDTH + 40, dtype=dtype)
    logits[0, legal] = logits[1, legal[1:]] = -torch.inf
    batch.step(logits)
    assert [row.isfinite().nonzero()[:, 0].tolist() for row in logits] == [legal, legal[:1]]
    assert batch.overruled.tolist() == [True, False]
    batch.reset(0)
    assert not batch.overruled.any()


@pytest.mark.usefixtures("any_path")
def test_rows_picks_which_rows_a_step_serves(guide):
    batch, (tag,) = guide.batch(CHOICES), encode(guide, "<tool_call>")
    expected, advanced = stepped(batch), guide.matcher(CHOICES[2])
    advanced.accept(tag)
    expected[2] = legal_tokens(advanced)
    served = stepped(batch, [tag, tag, -1], 3, rows=[2, -1, 0])
    assert served == [expected[2], list(range(WIDTH)), expected[0]]
    assert stepped(batch) == expected


@pytest.mark.usefixtures("any_path")
@pytest.mark.parametrize("rows", [None, [1, -1]])
def test_out_takes_the_result_and_spares_the_logits(guide, rows):
    logits = torch.randn(2, 3, WIDTH)[:, -1]
    before, out, in_place = logits.clone(), torch.zeros(2, WIDTH), logits.clone()
    guide.batch(CHOICES[:2]).step(logits, rows=rows, out=out)
    guide.batch(CHOICES[:2]).step(in_place, rows=rows)
    assert torch.equal(logits, before) and torch.equal(out, in_place)


def test_numpy_logits_and_a_column_of_tokens_will_do(guide):
    logits, (tag,) = np.ones((1, WIDTH), np.float16), encode(guide, "<tool_call>")
    guide.batch([md.required()]).step(logits, np.array([[tag]], np.int32))
    assert [np.flatnonzero(logits[0] == 1).tolist()] == stepped(guide.batch([md.required()]), [tag])


def test_reset_replays_what_a_preempted_row_had_written(guide):
    batch, output = guide.batch([md.none()] * 2), encode(guide, '<tool_call>\n{"name": "get')
    matcher = guide.matcher(md.required())
    assert all(map(matcher.accept, output))
    batch.reset(0, md.required(), output=output)
    batch.reset(1, md.specified("tree"), output=output)
    assert stepped(batch)[0] == legal_tokens(matcher)
    assert batch.failed.tolist() == [False, True]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda batch: batch.step(torch.ones(3, WIDTH)), "2 rows and the logits have 3"),
        (lambda batch: batch.step(torch.ones(2, WIDTH - 1)), "349 wide, but the guide has 350"),
        (lambda batch: batch.step(torch.ones(WIDTH)), r"\(rows, vocabulary\)"),
        (lambda batch: batch.step(torch.ones(2, WIDTH).double()), "not float64"),
        (lambda batch: batch.step(torch.ones(2, WIDTH), out=torch.ones(2, WIDTH).half()), "`out` must"),
        (lambda batch: stepped(batch, [1]), "`tokens` needs one integer for each of the 2"),
        (lambda batch: stepped(batch, [1.0, 2.0]), "`tokens` needs"),
        (lambda batch: stepped(batch, [[1], [2, 3]]), "`tokens` needs"),
        (lambda batch: stepped(batch, rows=[1, 1]), "at most once"),
        (lambda batch: stepped(batch, rows=[0, 2]), "from 0 to 1"),
        (lambda batch: stepped(batch, rows=[0, -2]), "from 0 to 1"),
        (lambda batch: batch.reset(2), "`row` takes whole numbers from 0 to 1"),
        (lambda batch: batch.reset(0, output=None), "`output` takes the token ids of one row"),
        (lambda batch: batch.reset(0, output="text"), "`output` takes"),
        (lambda batch: batch.reset(0, output=torch.ones(2, 3).long()), "`output` takes"),
        (lambda batch: batch.reorder([0]), "one number for each of the 2 rows"),
        (lambda batch: batch.reorder([0, -1]), "`parents` takes"),
        (lambda batch: batch.rollback(2), "`counts` takes whole numbers from 0 to 1"),
        (lambda batch: batch.rollback(1), "Row 0 can go back 0 tokens"),
    ],
)
def test_misuse_is_refused_and_changes_nothing(guide, misuse, message):
    batch = guide.batch(CHOICES[:2])
    before = stepped(batch)
    with pytest.raises(md.MaskError, match=message):
        misuse(batch)
    assert stepped(batch) == before


@pytest.mark.parametrize(
    ("choices", "options", "message"),
    [
        (md.auto(), {}, "one choice for each row"),
        ([], {}, "one choice for each row"),
        ([md.auto()], {"history": -1}, "`history` takes"),
        ([md.auto()], {"device": "mps"}, 'kept on "cpu" or "cuda"'),
    ],
)
def test_a_malformed_batch_is_refused(guide, choices, options, message):
    with pytest.raises(md.MaskdecodeError, match=message):
        guide.batch(choices, **options)
