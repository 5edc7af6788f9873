"""A trie's nodes say what its words say."""

from functools import reduce
from operator import or_

from hypothesis import example, given, settings
from hypothesis import strategies as st

from maskdecode.compiler import lexemes
from maskdecode.compiler.tracks import track_of
from maskdecode.schema.shapes import Text
from maskdecode_kernels.machine.layout import Edge, Lexeme, Node
from maskdecode_kernels.machine.lexemes import follow

LONG = "a" * 300  # deeper than a byte can count

words = st.text(st.sampled_from("\0 abé\ud83d\ude00😀"), max_size=5)


def nodes_of(record):
    """By prefix: what the node accepts and reaches, and its range of leaves."""
    found, pending = {}, [("", record[Lexeme.START])]
    for prefix, node in pending:
        fields = Node.ACCEPTS, Node.REACHES, Node.FIRST_LEAF, Node.END_LEAF
        found[prefix] = tuple(record[node + field] for field in fields)
        edges = [node + Node.SIZE + number * Edge.SIZE for number in range(record[node + Node.EDGES])]
        codes = [record[edge + Edge.FIRST] for edge in edges]
        assert codes == sorted(set(codes)) == [record[edge + Edge.LAST] for edge in edges]
        pending += [(prefix + chr(record[edge]), node + record[edge + Edge.TARGET]) for edge in edges]
    return found


@settings(derandomize=True, database=None, deadline=None)
@given(st.dictionaries(words, st.sampled_from([1, 3, 1 << 62]), min_size=1, max_size=12))
@example({LONG: 1, LONG + "b": 1, LONG[:256] + "b": 1})
def test_a_node_for_each_prefix(shapes):
    listed = sorted(shapes)
    values, leaves = {}, {}
    for prefix in {word[:length] for word in listed for length in range(len(word) + 1)}:
        below = [word for word in listed if word.startswith(prefix)]
        first = listed.index(below[0])
        values[prefix] = shapes.get(prefix, 0), reduce(or_, map(shapes.get, below)), 0, 0
        leaves[prefix] = Node.IS_LEAF if prefix in shapes else 0, 0, first, first + len(below)
    assert nodes_of(lexemes.value_lexeme(shapes, (), None)) == values
    assert nodes_of(lexemes.leaf_lexeme(listed)) == leaves


@settings(derandomize=True, database=None, deadline=None)
@given(st.sets(st.text(st.sampled_from(" ab_é\ud7a3\uf900😀"), max_size=4), min_size=1, max_size=8))
def test_the_kernel_writes_open_keys_as_the_general_writer_does(keys):
    leaves, tracks = tuple(sorted(keys)), ((track_of(Text()), 5),)
    quick, general = lexemes._open_keys(leaves, 5), lexemes._LexemeWriter(leaves, None, tracks, None).run()

    def fields_behind(record, text):
        node = record[Lexeme.START]
        for character in text:
            if not (node := follow(record, node, ord(character))):
                return None
        return record[node + Node.ACCEPTS : node + Node.SIZE]

    for prefix in {key[:length] for key in keys for length in range(5)}:
        for rest in ("", "\0", "a", "c", "\ud7ff", "\ud800", "\udfff", "\ue000", "\U0010ffff", "c\ud800"):
            assert fields_behind(quick, prefix + rest) == fields_behind(general, prefix + rest)
