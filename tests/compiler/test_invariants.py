"""What docs/design.md says of the tables, held against every record of real programs."""

from itertools import pairwise

import pytest
from support.samples import SCHEMAS, tools_of

import maskdecode as md
from maskdecode.compiler.fragments import prelude_of
from maskdecode_kernels.machine.layout import (
    MAX_SHAPES,
    Branch,
    Edge,
    Group,
    Header,
    Kind,
    Lexeme,
    Markup,
    Member,
    Need,
    Node,
)

pytestmark = pytest.mark.filterwarnings("ignore::maskdecode.MaskdecodeWarning")


@pytest.fixture(scope="module", params=["hermes", "qwen-xml"])
def program(request, tiny_tokenizer):
    return md.compile(tools_of(SCHEMAS), tiny_tokenizer, format=request.param).engine.program


def reachable(tables, starts):
    """Each Node or Markup, with the targets of its edges, which must be sorted and disjoint."""
    found, waiting = {}, list(starts)
    while waiting:
        if (node := waiting.pop()) not in found:
            edges = range(node + Node.SIZE, node + Node.SIZE + tables[node] * Edge.SIZE, Edge.SIZE)
            assert all(tables[edge + Edge.FIRST] <= tables[edge + Edge.LAST] for edge in edges)
            assert all(tables[one + Edge.LAST] < tables[other + Edge.FIRST] for one, other in pairwise(edges))
            found[node] = [node + tables[edge + Edge.TARGET] for edge in edges]
            waiting += found[node]
    return found


def count_leaves(tables, lexeme):
    """Each node's range must be its own leaf, and then those of its children in order."""

    def leaves(node):
        return range(tables[node + Node.FIRST_LEAF], tables[node + Node.END_LEAF])

    start = lexeme + tables[lexeme + Lexeme.START]
    for node, targets in reachable(tables, [start]).items():
        own = tables[node + Node.ACCEPTS] == Node.IS_LEAF
        assert list(leaves(node)[own:]) == [leaf for target in targets for leaf in leaves(target)]
    return len(leaves(start))


def test_one_function_can_follow_markup_and_nodes():
    assert (Markup.EDGES, Markup.SIZE) == (Node.EDGES, Node.SIZE)


def test_markup_lies_below_the_names_whose_leaves_are_the_tools(program):
    tables = program.tables.tolist()
    starts = [*program.markup.starts.values(), tables[Header.AFTER_NAME], tables[Header.AFTER_CALL]]
    assert not program.tables.flags.writeable
    assert max(reachable(tables, starts)) < tables[Header.NAMES] < tables[Header.TOOLS]
    assert count_leaves(tables, tables[Header.NAMES]) == len(program.leaves) == len(SCHEMAS)


def test_a_fragments_links_stay_inside_it(program):
    origin = len(prelude_of(program.settings).tables.words)
    for fragment in program.fragments.values():
        assert len(set(fragment.links)) == len(fragment.links) > 0
        assert all(0 <= fragment.words[link] - origin <= len(fragment.words) for link in fragment.links)


def test_branches_share_no_bit_and_needs_name_only_those(program):
    tables, groups = program.tables.tolist(), set()
    members = [(member, 1) for member in range(tables[Header.TOOLS], len(tables), Member.SIZE + Need.SIZE)]
    while members:
        (member, variants), shapes = members.pop(), 0
        for kind in range(Kind.COUNT):
            branch = tables[member + Member.VALUE] + kind * Branch.SIZE
            address, bits = tables[branch + Branch.ADDRESS], tables[branch + Branch.SHAPES]
            assert not shapes & bits << tables[branch + Branch.SHIFT]
            shapes |= bits << tables[branch + Branch.SHIFT]
            if bits and kind < Kind.OBJECT:
                assert count_leaves(tables, address) == 0
            elif bits and address not in groups:
                groups.add(address)
                slots, keys = tables[address + Group.SLOTS], tables[address + Group.KEYS]
                assert not keys or count_leaves(tables, keys) == slots
                slots += tables[address + Group.KEY_CLASSES] if keys else 1
                first, size = tables[address + Group.MEMBERS], tables[address + Group.MEMBER_WORDS]
                assert size == Member.SIZE + bits.bit_count() * Need.SIZE
                members += [(first + slot * size, bits.bit_count()) for slot in range(slots)]
        needs = [tables[member + Member.SIZE + index * Need.SIZE + Need.SHAPES] for index in range(variants)]
        assert shapes < 1 << MAX_SHAPES and not any(wanted & ~shapes for wanted in needs)
    assert len(groups) >= len(SCHEMAS)
