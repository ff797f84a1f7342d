"""The curves as a TensorBoard event file, written by a thread of its own.

The folder has one file, which holds the whole of each curve with each step once. Whenever appending
cannot keep that true (a new coordinator, a rollback, a failed write), a new file replaces it.
"""

import contextlib
import importlib
import logging
import queue
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from pscluster.common.stored.runfolder import RunFolder
from pscluster.psserver.monitor.curves import CLOCKS, Record, add_point

log = logging.getLogger(__name__)

PERIOD_SECONDS = 1.0
RETRY_SECONDS = 10.0
_PATTERN = "events.out.tfevents.{}.pscluster"


def _load_tensorboardx() -> None:
    """Imports tensorboardX without the optional libraries that it would spend seconds on loading."""
    extras = ("torch", "boto3", "google.cloud", "comet_ml", "matplotlib", "visdom")
    hidden = dict.fromkeys(name for name in extras if name not in sys.modules)
    sys.modules.update(hidden)  # type: ignore[arg-type]
    try:
        importlib.import_module("tensorboardX")
    finally:
        for name in hidden:
            del sys.modules[name]


def _tag(field: str) -> str:
    return f"test/{field.removeprefix('test_')}" if field.startswith("test_") else f"train/{field}"


class TensorBoard:
    """Owns the thread that writes the curves for TensorBoard.

    The coordinator gives it points. No method raises or waits for the disk, apart from `close` up to its
    deadline.
    """

    def __init__(self, run: RunFolder) -> None:
        self._run_folder = run
        self._inbox: queue.SimpleQueue[Record] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tensorboard", daemon=True)
        self._train: list[Record] = []
        self._tests: list[Record] = []
        self._writer: Any = None

    def add(self, points: Sequence[Record]) -> None:
        """Queues points.

        The thread starts with the first, so that loading it does not slow the job's start.
        """
        for point in points:
            self._inbox.put(point)
        if points and self._thread.ident is None:
            self._thread.start()

    def close(self, seconds: float = 5.0) -> None:
        """Waits for the last points to be written, which takes long only on a disk that hangs."""
        self._closing.set()
        if self._thread.ident is not None:
            self._thread.join(seconds)

    def _run(self) -> None:
        failed = False
        while True:
            last = self._closing.is_set()
            try:
                self._write_news()
            except (OSError, ImportError) as error:
                self._drop_writer()
                if not failed:
                    log.warning(
                        "cannot write TensorBoard events to %s: %s", self._run_folder.tensorboard, error
                    )
                failed = True
            if last:
                return self._drop_writer()
            self._closing.wait(PERIOD_SECONDS if self._writer else RETRY_SECONDS)

    def _write_news(self) -> None:
        news = [self._inbox.get() for _ in range(self._inbox.qsize())]
        for point in news:
            if add_point(self._train, self._tests, point):
                self._drop_writer()
        if self._writer:
            self._append(news)
        else:
            self._replace_file()

    def _replace_file(self) -> None:
        _load_tensorboardx()
        # SummaryWriter is not used: after a failed write its thread is dead, and its queue blocks for ever.
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.record_writer import RecordWriter

        folder = self._run_folder.tensorboard
        folder.mkdir(exist_ok=True)
        earlier = list(folder.glob(_PATTERN.format("*")))
        path = folder.absolute() / _PATTERN.format(f"{time.time():.6f}")
        try:
            self._writer = RecordWriter(str(path))
            # The second record makes a running TensorBoard forget what it read from an earlier file.
            for head in ({"file_version": "brain.Event:2"}, {"session_log": {"status": SessionLog.START}}):
                self._writer.write(Event(wall_time=time.time(), **head).SerializeToString())
            self._append(sorted([*self._train, *self._tests], key=lambda point: point["step"]))
        except OSError:
            earlier = [path]
            raise
        finally:
            for stale in earlier:
                stale.unlink(missing_ok=True)

    def _append(self, points: Sequence[Record]) -> None:
        from tensorboardX.proto.event_pb2 import Event

        for point in points:
            event = Event(wall_time=point.get("time", 0), step=point["step"])
            for field, value in point.items():
                if field not in ("step", "time") and isinstance(value, int | float | None):
                    event.summary.value.add(
                        tag=_tag(field), simple_value=float("nan") if value is None else value
                    )
            for worker, parts in point.get(CLOCKS, {}).items():
                for part, size in parts.items():
                    event.summary.value.add(tag=f"clock/{worker}/{part}", simple_value=size)
            self._writer.write(event.SerializeToString())
        self._writer.flush()

    def _drop_writer(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with contextlib.suppress(OSError):
                writer.close()
