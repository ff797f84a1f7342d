"""`pscluster.launch`: `ps-launch` as a function.

The launcher takes signals, sets up logging and forks, so it runs in a process of its own, which is
`deploy/launch/called.py`. This side only passes on its input, its output and Ctrl-C.
"""

import codecs
import json
import os
import selectors
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import IO, Any

from pscluster.common.errors import InputError, JobFailed

IN_JOB = "PSCLUSTER_IN_JOB"
"""This variable is set wherever a job runs the user's code."""

StrPath = str | os.PathLike[str]


def in_job() -> bool:
    """Returns whether a job runs this code. A script that launches itself does so only if this is false."""
    return IN_JOB in os.environ


def launch(
    job: StrPath | None = None,
    hosts: StrPath | None = None,
    out: StrPath | None = None,
    set: Mapping[str, Any] | Sequence[str] | None = None,
    resume: bool = False,
    *,
    args: Sequence[object] | None = None,
    module: str | None = None,
) -> dict[str, Any]:
    """Runs a job as `ps-launch` does, and returns its `result.json`, with the run's folder as `out`.

    `set` is a dict such as `{"cluster.workers": 4}`, or a list of `KEY=VALUE`. `args` are the script's own
    arguments, and `module` stands for `-m`. Raises InputError for bad input, and JobFailed if the job fails.
    Ctrl-C saves a checkpoint and ends the job, and then raises KeyboardInterrupt. Any thread may call this.
    """
    if in_job():
        raise InputError(
            "pscluster.launch() was called by code that a job runs, so each job would start another; "
            "put the call under `if not pscluster.in_job():`, and the training under `else:`"
        )
    if job is None and module is None:
        raise InputError("launch() needs a job, as in launch('train.py') or launch(module='pkg.train')")
    if not isinstance(resume, bool):
        raise InputError(f"launch(): resume is {resume!r}; give True or False, and the run's folder as `out`")
    paths = {"job": job, "module": module, "hosts": hosts, "out": out}
    request: dict[str, Any] = {name: _path(name, value) for name, value in paths.items()}
    answer = _call(request | {"overrides": _overrides(set), "resume": resume, "args": _words(args)})
    if "error" in answer:
        raise (InputError if answer["bad_input"] else JobFailed)(answer["error"])
    return answer


def _path(name: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or "\0" in (path := os.fsdecode(value)) or not path:
        wanted = {"job": "a file's path", "module": "a module's name", "hosts": "the path of a hosts file"}
        raise InputError(f"launch(): {name} is {value!r:.60}; give {wanted.get(name, 'a path')}")
    return os.path.expanduser(path)


def _overrides(given: object) -> list[str]:
    if isinstance(given, Mapping):
        return [f"{key}={_as_yaml(key, value)}" for key, value in given.items()]
    if given is None or (isinstance(given, list | tuple) and all(isinstance(text, str) for text in given)):
        return list(given or ())
    raise InputError(f"launch(): set is {given!r:.60}; give a dict, as in set={{'cluster.workers': 4}}")


def _as_yaml(key: object, value: object) -> str:
    def simplify(thing: Any) -> Any:
        return thing.tolist() if hasattr(thing, "tolist") else os.fspath(thing)

    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=simplify)
    except (TypeError, ValueError):
        raise InputError(
            f"launch(): set gives {key} the value {value!r:.60}; give a finite number, text, a list or a dict"
        ) from None


def _words(args: object) -> list[str]:
    kinds = str | int | float | os.PathLike
    if args is None or (isinstance(args, list | tuple) and all(isinstance(word, kinds) for word in args)):
        return [os.fsdecode(word) if isinstance(word, os.PathLike) else str(word) for word in args or ()]
    raise InputError(f"launch(): args is {args!r:.60}; give a list of words, as in args=['--lr', '3e-4']")


def _call(request: dict[str, Any]) -> dict[str, Any]:
    """Returns the launcher's answer, once its process has ended."""
    # A notebook has replaced these streams, and shows only what is written to its own.
    streams = [
        None if own is first else own
        for own, first in ((sys.stdout, sys.__stdout__), (sys.stderr, sys.__stderr__))
    ]
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    with open(os.memfd_create("pscluster-launch"), "w+", encoding="ascii") as letter:
        json.dump(request, letter)
        letter.seek(0)
        own = [str(letter.fileno()), str(os.getpid())]
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "pscluster.deploy.launch.called", *own],
            stdin=subprocess.DEVNULL,
            stdout=None if streams[0] is None else subprocess.PIPE,
            stderr=None if streams[1] is None else subprocess.PIPE,
            pass_fds=[letter.fileno()],
            env=os.environ | {IN_JOB: "1"},
            start_new_session=True,  # Ctrl-C must reach it once, through this process.
        ) as process:
            pipes = zip((process.stdout, process.stderr), streams, strict=True)
            _wait(process, {pipe: stream for pipe, stream in pipes if pipe})
        letter.seek(0)
        answer = letter.read().partition("\n")[2]
    if not answer:
        raise JobFailed(f"the launcher's process ended with status {process.returncode}, and left no result")
    return json.loads(answer)


def _wait(process: "subprocess.Popen[bytes]", streams: Mapping[IO[bytes], Any]) -> None:
    """Copies each pipe to its stream until the process ends. An exception first stops the job in order."""
    interruption: BaseException | None = None
    with selectors.PollSelector() as selector:
        for pipe, stream in streams.items():
            decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
            selector.register(pipe, selectors.EVENT_READ, (stream, decoder))
        while True:
            try:
                ended = process.poll() is not None
                ready = selector.select(0 if ended else 0.05)
                if ended and not ready:
                    break
                for key, _ in ready:
                    stream, decoder = key.data
                    if data := os.read(key.fd, 1 << 16):
                        stream.write(decoder.decode(data))
                        stream.flush()
                    else:
                        selector.unregister(key.fileobj)
            except BaseException as error:
                if interruption is None or not isinstance(error, Exception):
                    process.terminate()  # The launcher keeps the deadlines, and a second signal hurries it.
                interruption = interruption or error
    if interruption:
        raise interruption
