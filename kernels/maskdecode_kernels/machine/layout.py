"""The records that the compiler writes and the machine reads.

A guide's *tables* are one array of int64 words, and an *address* is an index into it; 0 means none.
A sequence's *state* is another such array. Each class below gives the offsets of one record's fields.

A JSON value may have several *shapes* at once, as in `anyOf`. They are followed side by side as the
bits of one word, so the machine is deterministic and never backtracks.
"""

from maskdecode_kernels.build.jit import constants

MAX_DEPTH = 64  # nested arrays and objects, the arguments included
MAX_SHAPES = 63  # the bits of a non-negative word
REMEMBERED_KEYS = 64  # undeclared keys and distinct items whose hashes are kept, over all open containers
UNBOUNDED = 1 << 60
NO_TOKEN = -1
MAX_SPACING = 16  # whitespace in a row, in markup. An indent may have this much, and more at each depth
INDENT = 4
END_OF_TEXT = 0xD800  # a surrogate, so no bytes spell it

SET_SHIFT = 5  # sets of keys, tools and tokens have 32 members to a word


def set_words(members: int) -> int:
    """The length of a set that has room for this many."""
    return (members + 31) >> SET_SHIFT


def state_words(frame_words: int) -> int:
    """The most that a state can need, if no frame is wider than this."""
    return State.SIZE + Frame.SIZE + MAX_DEPTH * frame_words + REMEMBERED_KEYS


@constants
class Header:
    """At address 0."""

    STATE_WORDS = 0  # the most that a state can need
    NAMES = 1  # Lexeme whose leaves are the tools
    TOOLS = 2  # a Member with one Need for each leaf of NAMES
    ARGUMENTS_PHASE = 3  # VALUE or VALUE_OR_SPACE; FIRST_KEY or RAW_KEY if the markup has opened them
    AFTER_NAME = 4  # Markup, as are the next five
    AFTER_CALL = 5
    AFTER_LAST_CALL = 6
    AFTER_XML_VALUE = 7
    AFTER_RAW_VALUE = 8  # which has read its own closing tag
    AFTER_NAME_AGAIN = 9  # where a format writes the name twice
    FRAME_WORDS = 10  # the most that one byte can add to a state
    # A raw value whose closing tag is misplaced ends within the next tag, in one of these texts. Each is up
    # to seven bytes, the last one lowest, or 0.
    KEY_START = 11
    END_START = 12
    ANSWER = 13  # a Member with one Need, in the tables of a choice that has an answer
    AFTER_ANSWER = 14  # Markup
    MARKUP_DIGEST = 15  # the same in all tables with this markup, and in no others
    ANSWER_IS_BARE = 16  # whether it is raw text, whose Lexeme has an edge for END_OF_TEXT where it may end
    SIZE = 17


@constants
class Edge:
    """A Node or Markup is followed by its edges, sorted and disjoint."""

    FIRST = 0  # code points for a Node, bytes for Markup
    LAST = 1
    TARGET = 2  # relative to the node that the edge leaves
    SIZE = 3


@constants
class Markup:
    """A position in everything around names and arguments: prose, thinking, tags and separators."""

    EDGES = 0
    ROLE = 1
    MAY_END = 2
    SLICE = 3  # in free text, PROSE or NEAR_TAG
    USUAL_BYTE = 4  # the one byte that the model's template would write next, or -1
    HURRIED = 5  # while thinking: where to go on once the budget is spent
    SIZE = 6


@constants
class Role:
    TAG = 0
    PROSE = 1
    THINKING = 2
    NAME_FOLLOWS = 3  # its edges are the name's rivals, which are followed beside it
    ARGUMENTS_FOLLOW = 4  # with this and the next, at the first byte that has no edge
    KEY_FOLLOWS = 5
    ANSWER_FOLLOWS = 6  # at the first byte but whitespace that has an edge. Edges are followed beside it


@constants
class Lexeme:
    """An automaton over characters, for a name, key, string or number. Its Guards follow it."""

    START = 0  # the first Node, relative to this record
    LISTED = 1  # whether it is only a trie; then printable ASCII may not be escaped
    GUARDS = 2
    LENGTH_CAP = 3  # the length register stops here
    MODULUS = 4  # of the remainder register; 1 if no shape has a multiple
    SETTLED = 5  # from this length on, no minimum matters
    ROOMY = 6  # up to this length, no maximum matters
    DIGEST = 7  # of at least its Nodes without leaves, to share passages; 0 if LISTED or with a multiple
    COUNTS_DOWN = 8  # whether it has one shape, which may end or go on after any character, up to LENGTH_CAP
    OTHER_KEYS = 9  # the one Node off the trie, if any key is allowed and all leaves end in a letter or digit
    SIZE = 10


@constants
class Guard:
    """A condition on one shape that is kept in a register, so that no table grows with its bound."""

    SHAPE = 0  # as a bit
    MIN_LENGTH = 1
    MAX_LENGTH = 2
    MULTIPLE = 3  # 1 for a length guard
    SIZE = 4


@constants
class Node:
    """A state of a Lexeme. Its edges follow it, and then a GuardHint for each Guard."""

    EDGES = 0
    ACCEPTS = 1  # the shapes that may end here, or IS_LEAF
    REACHES = 2  # the shapes that may end here or further on
    FREE = 3  # the shapes for which any text may follow
    FIRST_LEAF = 4  # the tools or declared keys at or below this node, in sorted order
    END_LEAF = 5
    SIZE = 6

    IS_LEAF = -1  # FIRST_LEAF ends here


@constants
class GuardHint:
    """What lies ahead of a Node for one guarded shape."""

    SHORTEST = 0  # for a length: the fewest and the most characters still to come
    LONGEST = 1
    TIGHT = 0  # for a multiple: whether one is known to lie ahead,
    FREE_DIGITS = 1  # and else how many arbitrary digits may follow, or -1
    SIZE = 2


@constants
class Kind:
    """A Value is one Branch for each of these."""

    STRING = 0  # under Style.RAW_SCALARS, every scalar
    BARE = 1  # numbers, true, false and null
    OBJECT = 2
    ARRAY = 3
    COUNT = 4


@constants
class Branch:
    ADDRESS = 0  # Lexeme or Group
    SHIFT = 1  # where its shapes lie among the value's
    SHAPES = 2  # all of them, unshifted
    SIZE = 3


@constants
class Group:
    """The object shapes, or the array shapes, of a value. A Variant for each follows it."""

    KEYS = 0  # Lexeme, or 0 in an array. Declared keys are leaves, others shape `class * VARIANTS + variant`
    SLOTS = 1  # declared keys or prefix items; more slots follow for each key class, or one for other items
    MEMBERS = 2  # a Member for each slot
    MEMBER_WORDS = 3
    SEEN_WORDS = 4
    COUNT_CAP = 5  # the count register stops here
    ORDERED = 6
    CLOSER = 7  # in XML arguments, the leaf that ends them; else -1
    KEY_CLASSES = 8  # of undeclared keys. No key is in two.
    VARIANTS = 9  # of an object
    STYLE = 10
    COMMA = 11  # the byte between its members
    BRACKET = 12  # the byte that closes it
    DISTINCT = 13  # whether it is an array of scalars that are remembered, as undeclared keys are
    SIZE = 14


@constants
class Style:
    """The bits by which a Group's syntax differs from JSON's. "Raw" text holds its own delimiters."""

    RAW_KEYS = 1
    RAW_SCALARS = 2
    PYTHON = 4  # strings and keys may have single quotes, and Python's escapes
    COMPACT = 8  # the template writes no space after a comma or a colon
    XML = 16  # markup follows each value, and a leaf among the keys closes the group
    TYPED = 32  # an array or object is opened by a raw word that ends in its bracket


@constants
class Variant:
    MIN_COUNT = 0
    MAX_COUNT = 1
    DEPTH = 2  # the least nesting that completes it
    REQUIRED = 3  # a set of slots
    DEPENDENCIES = 4  # pairs of slots: the first needs the second
    DEPENDENCIES_END = 5
    SIZE = 6


@constants
class Member:
    """What may stand in one slot. A Need for each variant follows it."""

    VALUE = 0
    SIZE = 1


@constants
class Need:
    SHAPES = 0  # those of the value's shapes that satisfy this variant; none if it forbids the slot
    DEPTH = 1
    RANK = 2  # the key's place in this variant's declared order, or -1; for an item, ONCE or -1
    SIZE = 3

    ONCE = -2  # each shape is one value, and the array's one seen word holds those that it has had


@constants
class State:
    """The registers. A stack of Frames follows them; words from TOP on mean nothing."""

    TOP = 0
    PHASE = 1
    THINKING_LEFT = 2  # tokens, or -1
    CALLS_LEFT = 3  # or -1
    FRAME = 4  # the innermost one
    DEPTH = 5
    REMEMBERED = 6
    OPENING = 7  # in an answer that may yet be a call: the Markup or name's Node that its bytes lead to
    NODE = 8  # Node or Markup. This and the rest are zero between lexemes, so equal states look equal.
    LEXEME = 9
    SHAPES = 10
    LENGTH = 11  # of the lexeme, or of the whitespace so far
    REMAINDER = 12  # of a number
    QUOTE = 12  # of a string or key under Style.PYTHON
    RIVAL = 12  # of a name: the Markup that the same bytes have led to
    PENDING = 13  # see characters.py
    CODE = 14
    KEY_HASH = 15  # of an undeclared key, or of an item under Group.DISTINCT
    SIZE = 16


@constants
class Frame:
    """An open array or object. The set of seen slots follows it, and then the hashes that it remembers.

    The outermost frame stands for the call: it has no group, and its member is the tool.
    """

    PARENT = 0
    GROUP = 1
    ALIVE = 2  # the variants that fit so far; each of them can still be completed
    COUNT = 3
    MEMBER = 4  # the one being written
    SIZE = 5


@constants
class Phase:
    ENDED = 0
    FAILED = 1
    MARKUP = 2
    FIRST_KEY = 3
    KEY_OR_SPACE = 4
    KEY_START = 5
    COLON = 6
    FIRST_ITEM = 7
    VALUE_OR_SPACE = 8
    VALUE = 9
    AFTER_VALUE = 10
    # From here on a lexeme is being read.
    BARE = 11
    KEY = 12
    STRING = 13
    # These have no escapes. They end where their automaton does, or as BARE does: at a byte that it refuses.
    NAME = 14
    RAW_KEY = 15
    RAW_VALUE = 16


@constants
class Allowed:
    """The run-time half of a choice. The set of allowed leaves of Header.NAMES follows it.

    Serials are positive and never used twice, so a cache can tell for whom a mask holds: for the choice
    alone, if the allowed tools had a say in it, and else for every choice with the same tables.
    """

    SERIAL = 0
    TABLES_SERIAL = 1
    TABLES = 2  # their address in the memory of the device that reads this record
    TABLE_WORDS = 3
    SIZE = 4


@constants
class Token:
    """What a token id is to a guide."""

    NEVER = 0
    TEXT = 1
    END = 2


@constants
class Slice:
    """A kind of state in which most tokens are known to be legal without stepping through them."""

    NONE = 0
    PROSE = 1
    NEAR_TAG = 2  # prose that ends in the start of a tag
    STRING = 3
    RAW = 4
    COUNT = 5

    # A token's cost in a slice is the number of characters that it begins, or one of these.
    TRY = -1
    NEVER = -2


@constants
class Row:
    """A sequence of a batch. Its Allowed follows it, and then a ring of its latest states."""

    SLOT = 0  # the current state's place in the ring
    UNDOABLE = 1  # how many earlier states the ring still holds
    OVERRULED = 2  # whether its legal scores have ever all been -inf
    SIZE = 3
