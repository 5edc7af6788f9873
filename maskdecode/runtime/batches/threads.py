"""Runs kernels on several threads, which are all at rest again when the call returns or raises.

An interrupt inside `ThreadPoolExecutor.submit` or `Thread.start` can leave a lock held, and then a later
call, or the process's exit, waits forever. So this uses only parts that are written in C.
"""

from __future__ import annotations

import os
import sys
import threading
from _thread import start_new_thread
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from queue import SimpleQueue

Task = Callable[[], None]


def thread_count() -> int:
    """As many as the host lets torch use."""
    return sys.modules["torch"].get_num_threads() if "torch" in sys.modules else 1


def run_together(tasks: Sequence[Task]) -> None:
    """The caller's thread takes part. An exception in it, such as an interrupt, drops what has not begun."""
    waiting, errors = deque(tasks), []
    busy = [threading.RLock() for _ in tasks[1:]]

    def help_under(lock: threading.RLock) -> None:
        with lock:
            try:
                _work_off(waiting)
            except BaseException as error:
                errors.append(error)

    try:
        for number, lock in enumerate(busy):
            _inbox(number).put(partial(help_under, lock))
        _work_off(waiting)
        _wait_for(busy)
    except BaseException:
        waiting.clear()
        _wait_for(busy)
        raise
    if errors:
        raise errors[0]


def _work_off(waiting: deque[Task]) -> None:
    while True:
        try:
            task = waiting.popleft()
        except IndexError:
            return
        task()


def _wait_for(busy: list[threading.RLock]) -> None:
    """A helper that takes its lock only later finds no task left."""
    for lock in busy:
        with lock:
            pass


@cache
def _inbox(number: int) -> SimpleQueue[Task]:
    """That of one helper, which starts when it is first needed and does not hold up the exit."""
    inbox: SimpleQueue[Task] = SimpleQueue()
    start_new_thread(_serve, (inbox,))
    return inbox


def _serve(inbox: SimpleQueue[Task]) -> None:
    while True:
        inbox.get()()


if hasattr(os, "register_at_fork"):  # a child inherits the inboxes, but none of their threads
    os.register_at_fork(after_in_child=_inbox.cache_clear)
