"""How processes are made to end. A container's first process ignores any signal that has no handler."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable

from pscluster.common.errors import EXIT_STATUS

INTERRUPTED = EXIT_STATUS["interrupted"]
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
ECHO_SECONDS = 0.3
"""Signals so close together are one request: `timeout` and a closing terminal each send theirs twice."""
_SET_PARENT_DEATH_SIGNAL, _SET_NAME = 1, 15


def on_stop_signals(handler: Callable[[int], None]) -> None:
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda number, _: handler(number))


def exit_on_stop_signals(leave_status: int = 0) -> None:
    """Makes a stop signal end this process at once, as suits the time before its member starts."""
    on_stop_signals(lambda number: os._exit(INTERRUPTED if number == signal.SIGINT else leave_status))


def interrupt_on_stop_signals() -> None:
    """Makes each stop signal raise KeyboardInterrupt, so that no half-written file stays."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)


def die_with(parent: int, name: str, how: int = signal.SIGKILL) -> None:
    """Makes a fresh child get a signal when its parent ends, and makes `ps` list it under `name`."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.prctl(_SET_PARENT_DEATH_SIGNAL, how)
        libc.prctl(_SET_NAME, name.encode())
    if os.getppid() != parent:
        os._exit(1)
