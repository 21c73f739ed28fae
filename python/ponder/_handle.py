"""Decides when something of C's is freed: once, after all that depend on it, and never under a call that uses it.

C leaves that order to its caller. But Python may close a thing from any thread, from the garbage collector, from a
signal's handler or at exit, and may raise KeyboardInterrupt between any two lines. That is why work under a lock is
passed as a function: a context manager written in Python could be interrupted with the lock still held.
"""

import _thread
import itertools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ._types import Error

T = TypeVar("T")
PATIENCE = 0.05  # seconds that a wait in C may last. Python sees Ctrl-C only between calls


class ThisThread(threading.local):
    in_hook = False  # this is an engine's thread, and every reply is waiting for it
    has_lock = False  # of some handle


this_thread = ThisThread()


def holding(lock: threading.Lock, work: Callable[[], T]) -> T:
    had_lock = this_thread.has_lock
    try:
        this_thread.has_lock = True
        with lock:
            return work()
    finally:
        this_thread.has_lock = had_lock


class Handle:
    """Owns one pointer, from `open` to `close`. One that is never opened only groups its children."""

    def __init__(self, name: str, free: Callable[[int], None] | None, parent: "Handle | None" = None) -> None:
        self.name, self.free, self.parent = name, free, parent
        self.children: set[Handle] = set()
        self.box: list[int | None] = []  # holds the pointer while there is one
        self.is_closed = False
        self.process = os.getpid()
        self.using, self.freeing = threading.Lock(), threading.Lock()
        if parent:
            parent.use(lambda _: parent.children.add(self))

    def use(self, work: Callable[[int | None], T]) -> T:
        """Lends the pointer, to one thread at a time."""
        if self.process != os.getpid():
            raise Error(f"the {self.name} was opened before a fork, and its threads are not in this process")

        def checked_work() -> T:
            if self.is_closed:
                raise Error(f"the {self.name} is closed")
            return work(self.box[0] if self.box else None)

        return holding(self.using, checked_work)

    def open(self, function: Callable[..., int | None], *arguments: Any) -> bool:
        """Takes the pointer that the function returns. False if that is NULL."""
        self.arguments = arguments  # C may go on pointing at them

        # A Ctrl-C during the call is raised as soon as Python has control again, before an assignment could save the
        # result. `extend` stores it with no Python in between.
        def call(_: object) -> bool:
            self.box.extend(itertools.starmap(function, [arguments]))
            return bool(self.box[0])

        return self.use(call)

    def cancel(self) -> None:
        """Tells C that the work is not wanted, where it has a way to hear that."""
        for child in list(self.children):
            child.cancel()

    def close(self, *, wait: bool = True) -> None:
        if self.process != os.getpid():
            return
        self.is_closed = True

        # To wait in a hook, or under a lock, could be to wait for oneself.
        if wait and not this_thread.in_hook and not this_thread.has_lock:
            self.release()
        else:
            _thread.start_new_thread(self.release, ())

    def collect(self) -> None:
        """For a finalizer. The collector runs on any thread: even on an engine's, just before or after a hook."""
        self.close(wait=threading.get_ident() == threading.main_thread().ident)

    def release(self) -> None:
        self.is_closed = True
        holding(self.using, lambda: None)  # then the last call has returned, and no child can be added
        holding(self.freeing, self.free_all)

    def free_all(self) -> None:
        # Each reply would wait for a step of the model. Cancelled together, they all wait for the same one.
        children = list(self.children)
        for child in children:
            child.cancel()
        for child in children:
            child.release()

        pointer = self.box.pop() if self.box else None
        if pointer and self.free:
            self.free(pointer)
        if self.parent:
            self.parent.children.discard(self)


def interruptibly(work: Callable[[], T]) -> T:
    """Does long work in C on another thread, so that this one can hear Ctrl-C. The work then ends unheeded."""
    results: list[T] = []
    errors: list[BaseException] = []
    unfinished = threading.Lock()
    unfinished.acquire()

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
        unfinished.release()

    threading.Thread(target=run, name="ponder", daemon=True).start()
    while not unfinished.acquire(timeout=PATIENCE):
        pass
    if errors:
        raise errors.pop()
    return results.pop()
