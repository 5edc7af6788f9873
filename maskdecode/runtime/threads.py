"""Runs kernels on several threads, which are all at rest again when the call returns or raises."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache


def thread_count() -> int:
    """As many as the host lets torch use."""
    return sys.modules["torch"].get_num_threads() if "torch" in sys.modules else 1


def run_together(tasks: Sequence[Callable[[], None]]) -> None:
    """The caller's thread takes part. An exception in it, such as an interrupt, drops what has not begun."""
    waiting = deque(tasks)
    busy = [threading.Lock() for _ in tasks[1:]]

    def work_under(lock: threading.Lock) -> None:
        with lock:
            _work_off(waiting)

    try:
        helpers = [_pool().submit(work_under, lock) for lock in busy]
        _work_off(waiting)
        for helper in helpers:
            helper.result()
    except BaseException:
        # Not by their futures: an interrupt inside `submit` loses one whose task runs all the same.
        waiting.clear()
        for lock in busy:
            with lock:
                pass
        raise


def _work_off(waiting: deque[Callable[[], None]]) -> None:
    while True:
        try:
            task = waiting.popleft()
        except IndexError:
            return
        task()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="maskdecode")


if hasattr(os, "register_at_fork"):  # a child inherits the pool, but none of its threads
    os.register_at_fork(after_in_child=_pool.cache_clear)
