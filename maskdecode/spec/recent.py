"""A cache that is bounded by the size of what it holds, since one schema may outweigh a thousand others."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class Recent(Generic[Key, Item]):
    """Drops the least recently used items once their sizes add up to more than `capacity`. Thread-safe."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size = capacity, 0
        self._entries: OrderedDict[Key, tuple[Item, int, Mapping[Hashable, int]]] = OrderedDict()
        self._holders: dict[Hashable, int] = {}  # by shared part: how many items hold it
        self._lock = threading.Lock()

    def get(self, key: Key) -> Item | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return None

    def put(self, key: Key, item: Item, size: int, shared: Mapping[Hashable, int] | None = None) -> None:
        """`shared` has the sizes of parts that other items may hold too. Each is counted once."""
        shared = shared or {}
        with self._lock:
            if key in self._entries or size + sum(shared.values()) > self.capacity:
                return
            self._entries[key] = item, size, shared
            self.size += size
            for part, part_size in shared.items():
                holders = self._holders.get(part, 0)
                self._holders[part] = holders + 1
                if not holders:
                    self.size += part_size
            while self.size > self.capacity:
                self._drop_oldest()

    def _drop_oldest(self) -> None:
        _, (_, size, shared) = self._entries.popitem(last=False)
        self.size -= size
        for part, part_size in shared.items():
            self._holders[part] -= 1
            if not self._holders[part]:
                del self._holders[part]
                self.size -= part_size

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._holders.clear()
            self.size = 0
