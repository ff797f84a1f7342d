"""Records what a member does during a few steps, for `ps-model time --trace`.

The spans go to the member's output, and so reach its log in the run's folder from any host. Unless
PSCLUSTER_TRACE holds the steps, as FIRST-LAST, `ON` is false and nothing else here may be called.
"""

import contextlib
import os
import re
import socket
import threading
import time
from collections.abc import Iterator, Sequence

import msgspec

from pscluster.common.model.tensors import Floats
from pscluster.common.protocol import messages as m

VARIABLE = "PSCLUSTER_TRACE"
PREFIX = "INFO trace "
MAX_SPANS, SPANS_IN_A_LINE = 200_000, 100

_wanted = re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", os.environ.get(VARIABLE, ""))
ON = _wanted is not None
STEPS = range(int(_wanted[1]), int(_wanted[2]) + 1) if _wanted else range(0)


class Span(msgspec.Struct, array_like=True):
    name: str
    thread: str
    start: float
    end: float
    """Both times are by this host's monotonic clock."""
    step: int
    message: str = ""
    """A key that is equal in the spans of a message's sender and its receiver."""
    sent: bool = False
    nbytes: int = 0


class Report(msgspec.Struct):
    """One line of output. A member's first line has no spans, and only says that more will come."""

    host: str
    spans: list[Span] = []
    last: bool = False


class _Recorder:
    """Holds this process's spans until they are printed. Any thread may add one."""

    def __init__(self) -> None:
        self.step, self.spans, self.begun, self.ended = -1, list[Span](), False, False
        self.lock = threading.Lock()


_recorder = _Recorder()


def _print(report: Report) -> None:
    data = b"\n" + PREFIX.encode() + msgspec.json.encode(report) + b"\n"
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(2, data) :]


def reach(step: int) -> None:
    """Records that this member has come to a step. The spans are printed once the traced steps are over."""
    with _recorder.lock:
        _recorder.step = max(_recorder.step, step)
        if not _recorder.begun:
            _recorder.begun = True
            _print(Report(socket.gethostname()))
    if step > STEPS.stop:
        flush()


def flush() -> None:
    with _recorder.lock:
        if _recorder.begun and not _recorder.ended:
            _recorder.ended, spans = True, _recorder.spans
            for at in range(0, len(spans) or 1, SPANS_IN_A_LINE):
                stop = at + SPANS_IN_A_LINE
                _print(Report(socket.gethostname(), spans[at:stop], last=stop >= len(spans)))


def add(
    name: str, start: float, end: float, step: int, message: str = "", sent: bool = False, nbytes: int = 0
) -> None:
    if step in STEPS and not _recorder.ended and len(_recorder.spans) < MAX_SPANS:
        thread = threading.current_thread().name
        _recorder.spans.append(Span(name, thread, start, end, step, message, sent, nbytes))


@contextlib.contextmanager
def span(name: str) -> Iterator[None]:
    start, step = time.monotonic(), _recorder.step
    yield
    add(name, start, time.monotonic(), step)


@contextlib.contextmanager
def passing(caller: str, message: m.Message, arrays: Sequence[Floats], *, sent: bool) -> Iterator[None]:
    """Surrounds the sending of a message, or the work on one. `caller` made the connection."""
    step, kind = getattr(message, "step", None), type(message).__name__
    if step is None or not isinstance(message, m.InView) or isinstance(message, m.Arm | m.Evaluated):
        yield
        return
    if not sent and isinstance(message, m.Push | m.Forward | m.Apply):
        reach(step)
    chunks = getattr(message, "chunks", None) or (getattr(message, "chunk", ""),)
    key, start = f"{caller} {kind} {message.view} {step} {chunks[0]}", time.monotonic()
    yield
    # A version is the answer to the step before it.
    step = min(step - 1, _recorder.step) if isinstance(message, m.Values) else step
    nbytes = sum(array.nbytes for array in arrays)
    add(f"{'send' if sent else 'take'} {kind.lower()}", start, time.monotonic(), step, key, sent, nbytes)
