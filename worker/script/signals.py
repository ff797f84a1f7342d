"""Shares SIGTERM between a worker, for which it means "leave the job", and its script."""

import contextlib
import os
import signal
from collections.abc import Callable


def watch_sigterm() -> Callable[[], bool]:
    """Returns a function that says whether SIGTERM has come, even if the script has a handler of its own.

    Processes that the script forks get the default handler back, or `multiprocessing` could not end them.
    """
    workers_handler, seen = signal.getsignal(signal.SIGTERM), set[int]()
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)

    def has_come() -> bool:
        with contextlib.suppress(BlockingIOError):
            seen.update(os.read(reader, 1 << 16))
        return signal.SIGTERM in seen

    def hold_back(how: int) -> None:
        signal.pthread_sigmask(how, [signal.SIGTERM])

    def in_child() -> None:
        if (other := signal.set_wakeup_fd(-1)) not in (writer, -1):
            signal.set_wakeup_fd(other)
        if signal.getsignal(signal.SIGTERM) is workers_handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        hold_back(signal.SIG_UNBLOCK)

    # The signal is held back across the fork, since a child that is ended at once would otherwise miss it.
    os.register_at_fork(
        before=lambda: hold_back(signal.SIG_BLOCK),
        after_in_parent=lambda: hold_back(signal.SIG_UNBLOCK),
        after_in_child=in_child,
    )
    return has_come
