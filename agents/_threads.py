"""Blocking work that neither waits for a free thread nor keeps the process from ending."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")


class DaemonThreads(ThreadPoolExecutor):
    """A new thread for each call. It is a `ThreadPoolExecutor` because a loop takes no other as its default."""

    def submit(self, function: Callable[P, T], /, *arguments: P.args, **options: P.kwargs) -> Future[T]:
        future = Future[T]()
        threading.Thread(target=_run, args=(partial(function, *arguments, **options), future), daemon=True).start()
        return future


def _run(function: Callable[[], T], future: Future[T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


def in_own_thread(function: Callable[[], T]) -> "asyncio.Future[T]":
    """For Earmark's own work, since the application's tools may have blocked every thread of the loop's pool."""
    return asyncio.get_running_loop().run_in_executor(DaemonThreads(), function)
