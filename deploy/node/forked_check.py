"""Runs a check in a fork. The supervisor forks members later, so it must never hold a thread or a GPU."""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import msgspec

from pscluster.common.errors import InputError, JobFailed, encodable
from pscluster.deploy.stop_signals import STOP_SIGNALS, die_with

T = TypeVar("T")


def in_fork(function: Callable[[], T], kind: Any) -> T:
    """Calls `function` in a fork, and returns its result, whose type is `kind`.

    It passes on JobFailed, and InputError without its key. `function` must keep its own deadlines.
    """
    (reader, writer), parent = os.pipe(), os.getpid()
    pid = os.fork()
    if not pid:
        _answer(function, writer, parent)
    try:
        os.close(writer)
        with open(reader, "rb") as pipe:
            data = pipe.read()
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    if not data:
        raise JobFailed("a check before the start crashed or was killed; this host may be out of memory")
    status, value = msgspec.json.decode(data, type=tuple[int, msgspec.Raw])
    if status:
        raise (InputError if status == 2 else JobFailed)(msgspec.json.decode(value))
    return msgspec.json.decode(value, type=kind)


def _answer(function: Callable[[], object], writer: int, parent: int) -> NoReturn:
    try:
        signal.set_wakeup_fd(-1)
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # The parent decides.
        die_with(parent, "ps-check")
        outcome: tuple[int, object]
        try:
            outcome = 0, function()
        except (InputError, JobFailed) as error:
            outcome = 2 if isinstance(error, InputError) else 1, encodable(str(error))
        sys.stderr.flush()
        with open(writer, "wb") as pipe:
            pipe.write(msgspec.json.encode(outcome))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)
