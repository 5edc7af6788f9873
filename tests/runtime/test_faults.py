"""Interrupts, forks, copies and spawned workers leave sequences whole."""

import copy
import gc
import multiprocessing
import os
import pickle
import threading
import time
import weakref
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from support.samples import SCHEMAS, record, tools_of
from support.walks import encode, legal_tokens

import maskdecode as md
from maskdecode.runtime import matcher
from maskdecode.runtime.batches import cpu_batch, threads
from maskdecode.runtime.budget.stepper import Stepper

CALL = '<tool_call>\n{"name": "get_file", "arguments": {"path": "'


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(tools_of(SCHEMAS), tiny_tokenizer)


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(cpu_batch, "SCORES_PER_THREAD", 1)
    monkeypatch.setattr(cpu_batch, "thread_count", lambda: 2)


@pytest.mark.parametrize("moment", ["while it submits", "while it works", "while it waits"])
def test_an_interrupt_leaves_no_thread_at_work(monkeypatch, moment):
    begun, done, main = threading.Event(), [], threading.current_thread()

    def task():
        if threading.current_thread() is main:
            begun.wait(10)
            if moment == "while it works":
                raise KeyboardInterrupt
        elif not begun.is_set():
            begun.set()
            time.sleep(0.1)
            done.append(True)

    class Inbox:
        def put(self, work):
            threading.Thread(target=work).start()
            begun.wait(10)
            if moment == "while it submits":
                raise KeyboardInterrupt

    def interrupt_the_first_wait(busy):
        patch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(threads, "_inbox", lambda number: Inbox())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if moment == "while it waits":
            patch.setattr(threads, "_wait_for", interrupt_the_first_wait)
        threads.run_together([task, task])
    assert done


def test_a_helpers_error_is_raised_and_the_helper_goes_on():
    both, caller = threading.Barrier(2, timeout=10), threading.get_ident()

    def fail_in_the_helper():
        both.wait()
        if threading.get_ident() != caller:
            raise MemoryError

    for _ in range(2):
        with pytest.raises(MemoryError):
            threads.run_together([fail_in_the_helper] * 2)


@pytest.mark.usefixtures("two_threads")
def test_a_task_keeps_its_logits_alive(guide, monkeypatch):
    tasks = []
    monkeypatch.setattr(cpu_batch, "run_together", tasks.extend)
    logits = np.zeros((2, guide.vocab_size), np.float32)
    guide.batch([md.required()] * 2).step(logits)
    alive = weakref.ref(logits)
    del logits
    gc.collect()
    assert len(tasks) == 2 and alive() is not None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.usefixtures("two_threads")
def test_a_forked_child_steps_on_threads_of_its_own(guide):
    def step():
        logits = np.zeros((4, guide.vocab_size), np.float32)
        guide.batch([md.required()] * 4).step(logits)
        assert np.isinf(logits).any(1).all()

    step()
    child = multiprocessing.get_context("fork").Process(target=step, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


class Watched:
    """Stands in for a matcher's kernel: counts its calls, and is interrupted behind the chosen one."""

    def __init__(self, owner, interrupted=None):
        self.kernel, self.interrupted, self.calls = owner._accept, interrupted, 0
        owner._accept = self

    def __call__(self, token):
        verdict = self.kernel(token)
        self.calls += 1
        if self.calls == self.interrupted:
            raise KeyboardInterrupt
        return verdict


def after(guide, tokens):
    sequence = guide.matcher(md.required())
    assert all(map(sequence.accept, tokens))
    return sequence


def test_an_interrupt_moves_a_matchers_state_and_history_together(guide):
    tokens = encode(guide, CALL)
    sequence = after(guide, tokens[:-1])
    Watched(sequence, interrupted=1)
    with pytest.raises(KeyboardInterrupt):
        sequence.accept(tokens[-1])
    assert legal_tokens(sequence) == legal_tokens(after(guide, tokens[:-1]))
    Watched(sequence, interrupted=2)
    with pytest.raises(KeyboardInterrupt):
        sequence.rollback(2)
    assert legal_tokens(sequence) == legal_tokens(after(guide, tokens[:-3]))


def test_rolling_back_one_token_at_a_time_is_linear(guide):
    call, count = encode(guide, CALL), 3_000
    sequence = after(guide, call + [ord("a")] * count)
    kernel = Watched(sequence)
    for _ in range(count + 1):
        sequence.rollback(1)
    assert kernel.calls < count * matcher.CHECKPOINT_GAP
    assert legal_tokens(sequence) == legal_tokens(after(guide, call[:-1]))


def test_a_processor_with_a_budget_is_copied_in_mid_turn(guide):
    processor, ids = guide.processor(md.required(), finish_within=450), []
    scores = torch.zeros(1, guide.vocab_size)
    for token in [guide.eos_token_ids[0], *encode(guide, CALL), *[ord("a")] * 400]:
        ids.append(token)
        processor(torch.tensor([ids]), scores)
    twin = copy.deepcopy(processor)
    while ids[-1] not in guide.eos_token_ids:
        ids.append(int(processor(torch.tensor([ids]), scores).argmax()))
    length = len(ids)
    del ids[1 + len(encode(guide, CALL)) + 400 :]
    while ids[-1] not in guide.eos_token_ids:
        ids.append(int(twin(torch.tensor([ids]), scores).argmax()))
    assert len(ids) == length <= 451 and guide.parse(ids[1:]).calls[0].errors == []


def first_legal_tokens(guide):
    return guide.tools, guide.vocab_size, legal_tokens(guide.matcher(md.required()))


@pytest.mark.filterwarnings("ignore::maskdecode.MaskdecodeWarning")
def test_a_guide_pickles_as_its_inputs_and_works_in_a_spawned_worker(tiny_tokenizer):
    options = {"format": "llama3", "vocab_size": 400, "key_order": "declared", "eos_token_ids": [7]}
    guide = md.compile(tools_of(SCHEMAS), tiny_tokenizer, **options)
    copied = pickle.loads(pickle.dumps(guide))
    assert copied.engine.program.settings == guide.engine.program.settings and copied.eos_token_ids == (7,)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(first_legal_tokens, guide).result() == first_legal_tokens(guide)


def test_what_a_guide_makes_says_that_it_does_not_pickle(guide):
    for made in (guide.matcher(), guide.batch([md.auto()]), guide.processor()):
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(made)


def test_a_row_follows_only_a_guide_of_the_same_tokenizer_object(guide):
    batch = guide.batch([md.auto()])
    with pytest.raises(md.MaskError, match="one tokenizer object"):
        batch.reset(0, guide=pickle.loads(pickle.dumps(guide)))
    with pytest.raises(md.MaskError, match="not a list"):
        batch.reset(0, guide=tools_of(SCHEMAS))


def test_a_budget_that_is_far_too_small_is_refused_after_a_short_search(tiny_tokenizer, monkeypatch):
    many = {"type": "array", "items": {"type": "integer"}, "minItems": 100_000}
    guide = md.compile(tools_of({"f": record({"a": many}, "a")}), tiny_tokenizer)
    steps, after_text = [], Stepper.after_text
    monkeypatch.setattr(Stepper, "after_text", lambda *given: steps.append(1) or after_text(*given))
    with pytest.raises(md.BudgetError, match="fits in 256 tokens"):
        guide.processor(md.required(), finish_within=256)(
            torch.tensor([[1]]), torch.zeros(1, guide.vocab_size)
        )
    assert len(steps) < many["minItems"]
