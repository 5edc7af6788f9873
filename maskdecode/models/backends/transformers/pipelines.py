"""Finds the turns that a transformers `pipeline` returns, which are text and may span several `generate`s."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from maskdecode.errors import MaskError
from maskdecode.runtime.cursor import Cursor
from maskdecode.spec.reply import Reply
from maskdecode.tokens.vocabulary import Vocabulary


def is_pipeline_output(given: Any) -> bool:
    while isinstance(given, list) and given:
        given = given[0]
    return isinstance(given, Mapping) and not given.keys().isdisjoint(
        {"generated_text", "generated_token_ids"}
    )


def pipeline_replies(output: Any, beginnings: Sequence[Cursor]) -> list[Reply]:
    """`beginnings` are those of the latest prompts, in their order."""
    by_prompt = output if isinstance(output, list) else [output]
    if not isinstance(by_prompt[0], list):
        by_prompt = [by_prompt]
    replies = []
    for back, records in zip(range(len(by_prompt), 0, -1), by_prompt, strict=True):
        own = beginnings[-back:][:1] if back <= len(beginnings) else []
        replies += [_reply(record, own, beginnings) for record in records]
    return replies


def _reply(record: Mapping[str, Any], own: Sequence[Cursor], others: Sequence[Cursor]) -> Reply:
    """Equal prompts in one batch share a beginning, so the count of prompts may point to the wrong one."""
    for beginnings in (own, others):
        if found := [
            turn.verdict().with_refusals() for first in beginnings for turn in _turns(record, first)
        ]:
            return max(found, key=lambda reply: len(reply.refused))
    raise MaskError(
        "This processor has not seen that output, or not lately. Pass what the pipeline has just returned. "
        "If the tokenizer parses its replies, call the pipeline with return_tensors=True."
    )


def _turns(record: Mapping[str, Any], first: Cursor) -> Iterator[Cursor]:
    """A processor never sees the last token, so that is whatever the record has beyond a branch."""
    vocabulary = first.rules.engine.codec.vocabulary
    ends, ids = first.rules.engine.codec.end_ids, record.get("generated_token_ids")
    text = _bare(_text_of(record) if ids is None else _spelled(ids, vocabulary), vocabulary)
    for branch in first.branches():
        turn = first.end_of(branch.output)
        seen = _bare(_spelled(turn.output, vocabulary), vocabulary)
        _, found, rest = text.rpartition(seen) if seen else ("", "", "")
        last = vocabulary.encode(rest)
        if found and len(last) <= (0 if turn.finished else 1):
            yield turn if turn.finished else _with_last(turn, last, ends[0])


def _with_last(turn: Cursor, last: list[int], end: int) -> Cursor:
    onward = turn.follow(last or [end])
    return onward if onward.is_legal else turn


def _text_of(record: Mapping[str, Any]) -> str:
    text = record["generated_text"]
    return text if isinstance(text, str) else text[-1].get("content") or ""


def _spelled(ids: Sequence[int], vocabulary: Vocabulary) -> str:
    return vocabulary.spell(ids).decode(errors="replace")


def _bare(text: str, vocabulary: Vocabulary) -> str:
    """Without the markup tokens and the spaces, which decoding may have dropped."""
    return "".join(vocabulary.markup_pattern.sub("", text).split())
