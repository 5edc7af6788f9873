"""Runs a generator that yields at every forward pass in a thread, where it can be stopped between two."""

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TypeVar

Item = TypeVar("Item")


def in_thread(items: Generator[Item, None, None]) -> Generator[Item, None, None]:
    """`items`, run ahead in a thread: a reader who stops reading then holds up no one else."""
    arrived: queue.SimpleQueue[Item | _End] = queue.SimpleQueue()
    stop = _start(items, arrived.put)
    try:
        while not isinstance(item := arrived.get(), _End):
            yield item
    finally:
        stop.set()
    if item.error:
        raise item.error


async def off_loop(items: Generator[Item, None, None]) -> AsyncGenerator[Item, None]:
    """The same for an event loop. Cancelling returns at once, and the thread ends at its next item."""
    arrived: asyncio.Queue[Item | _End] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def send(item: Item | _End) -> None:
        with suppress(RuntimeError):  # the loop was closed during the last token
            loop.call_soon_threadsafe(arrived.put_nowait, item)

    stop = _start(items, send)
    try:
        while not isinstance(item := await arrived.get(), _End):
            yield item
    finally:
        stop.set()
    if item.error:
        raise item.error


@dataclass
class _End:
    error: BaseException | None = None


def _start(items: Generator[Item, None, None], send: Callable[[Item | _End], object]) -> threading.Event:
    stop = threading.Event()

    def work() -> None:
        try:
            with closing(items):
                for item in items:
                    if stop.is_set():
                        break
                    send(item)
        except BaseException as error:
            send(_End(error))
        else:
            send(_End())

    threading.Thread(target=work, name="maskdecode").start()
    return stop
