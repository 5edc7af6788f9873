"""Hashes of undeclared keys and of distinct items, and whether a number can still become a new one."""

from maskdecode_kernels.build.jit import Words, shared
from maskdecode_kernels.machine.characters import Byte
from maskdecode_kernels.machine.containers import remembers
from maskdecode_kernels.machine.layout import Edge, Node

# A multiply-with-carry hash, which stays below 2**62 and so means the same in Python, on a CPU and on a GPU.
HASH_MULTIPLIER, HASH_SPLIT = 4_193_549, 40
ENDS_IN_WORD = 1 << 62  # added to the hash of a JSON text whose last character is an ASCII letter or digit

STRING_SEED, BARE_SEED = 1, 2  # an item's hash starts at one of these, so it is never 0
FORK_BITS, PATH_BITS = 4, 60  # a bare word has at most 14 ways on


@shared
def hash_behind(hashed: int, character: int) -> int:
    carry, low = hashed >> HASH_SPLIT, hashed & (1 << HASH_SPLIT) - 1
    return low * HASH_MULTIPLIER + carry + character + 1


MINUS_HASH = BARE_SEED * HASH_MULTIPLIER + ord("-") + 1


@shared
def bare_hash_behind(tables: Words, hashed: int, character: int, target: int) -> int:
    """`character` leads to the Node `target`. The integer -0 is 0."""
    is_minus_zero = hashed == MINUS_HASH and character == Byte.ZERO and not tables[target + Node.EDGES]
    return hash_behind(BARE_SEED if is_minus_zero else hashed, character)


@shared
def _count_ways(tables: Words, node: int) -> int:
    """Its characters, and its end if it has one."""
    ways = 1 if tables[node + Node.ACCEPTS] else 0
    for index in range(tables[node + Node.EDGES]):
        edge = node + Node.SIZE + index * Edge.SIZE
        ways += tables[edge + Edge.LAST] - tables[edge + Edge.FIRST] + 1
    return ways


@shared
def _nth_character(tables: Words, node: int, number: int) -> tuple[int, int]:
    """With the Node that it leads to."""
    edge = node + Node.SIZE
    while number > tables[edge + Edge.LAST] - tables[edge + Edge.FIRST]:
        number -= tables[edge + Edge.LAST] - tables[edge + Edge.FIRST] + 1
        edge += Edge.SIZE
    return tables[edge + Edge.FIRST] + number, node + tables[edge + Edge.TARGET]


@shared
def has_new_word(tables: Words, state: Words, start: int, start_hash: int) -> bool:
    """Whether a bare word that has come to `start` can still become one that the open array lacks.

    It tries them in order, so at most one more than are remembered. In place of a stack, `path` has the
    way to take at each fork, the first one highest.
    """
    path = 0
    while True:
        node, hashed = start, start_hash
        shift, next_path = PATH_BITS, 0
        while True:
            ways, way = _count_ways(tables, node), 0
            if ways > 1:
                if not shift:  # a range with this many forks has more numbers than are remembered
                    return True
                shift -= FORK_BITS
                way = (path >> shift) % (1 << FORK_BITS)
                if way + 1 < ways:
                    next_path = ((path >> shift) + 1) << shift
            if tables[node + Node.ACCEPTS]:
                if way == 0:
                    break
                way -= 1
            character, node = _nth_character(tables, node, way)
            hashed = bare_hash_behind(tables, hashed, character, node)
        if not remembers(tables, state, hashed):
            return True
        if not next_path:
            return False
        path = next_path
