"""Earley's recogniser, for the grammars that no finite automaton is enough for."""

from collections import defaultdict

from maskdecode.automata.dfa import Dfa, Effort, follow_edge

FIRST_LABEL = 0x110000  # past the last code point

_STEPS_PER_CHARACTER = 100  # beside an Effort's own. Only an ambiguous grammar needs more

_Item = tuple[int, int, int]
"""A state, the label of the rule that it is in, and the offset at which that rule began."""


def fitting_length(rules: Dfa, text: str) -> tuple[int, bool]:
    """How much of `text` can begin a whole one, and whether it is whole. May raise TooManyStates.

    `rules` takes a rule's label and then its body, in which a label stands for a text of that rule. The
    first label is that of the whole text.
    """
    entries = dict(_labelled(rules, 0))
    calls = [_labelled(rules, state) for state in range(rules.states)]
    callers: list[dict[int, set[_Item]]] = []  # by offset and label: where to go on behind that rule
    effort = Effort()
    items = {(entries[FIRST_LABEL], FIRST_LABEL, 0)}
    for offset in range(len(text) + 1):
        effort.spend(-_STEPS_PER_CHARACTER)
        callers.append(defaultdict(set))
        empty_rules = set()
        pending = list(items)
        while pending:
            state, rule, origin = pending.pop()
            found: list[_Item] = []
            if state in rules.accepting:
                found += callers[origin].get(rule, ())
                if origin == offset:
                    empty_rules.add(rule)
            for label, target in calls[state]:
                # A last reference returns to its rule's own callers, so right recursion takes linear time.
                is_last = not rules.edges[target] and 0 < origin < offset
                returns = callers[origin][rule] if is_last else {(target, rule, origin)}
                effort.spend(len(returns))
                callers[offset][label] |= returns
                if label in entries:  # or else it has no text
                    found.append((entries[label], label, offset))
                if label in empty_rules:
                    found.append((target, rule, origin))
            effort.spend(1 + len(found))
            new = set(found) - items
            pending += new
            items |= new
        if offset == len(text):
            break
        code = ord(text[offset])
        moved = ((follow_edge(rules, state, code), rule, origin) for state, rule, origin in items)
        items = {(state, rule, origin) for state, rule, origin in moved if state is not None}
        if not items:
            return offset, False
    return len(text), any(rule == FIRST_LABEL and state in rules.accepting for state, rule, _ in items)


def _labelled(rules: Dfa, state: int) -> list[tuple[int, int]]:
    return [
        (label, target)
        for first, last, target in rules.edges[state]
        for label in range(max(first, FIRST_LABEL), last + 1)
    ]
