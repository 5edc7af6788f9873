"""A cache that is bounded by the size of what it holds, since one schema may outweigh a thousand others."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class Recent(Generic[Key, Item]):
    """Drops the least recently used items once their sizes add up to more than `capacity`. Thread-safe."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size = capacity, 0
        self._entries: OrderedDict[Key, tuple[Item, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Key) -> Item | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return None

    def put(self, key: Key, item: Item, size: int) -> None:
        with self._lock:
            if key in self._entries or size > self.capacity:
                return
            self._entries[key] = item, size
            self.size += size
            while self.size > self.capacity:
                _, (_, freed) = self._entries.popitem(last=False)
                self.size -= freed

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.size = 0
