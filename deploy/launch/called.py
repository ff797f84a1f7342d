"""The process in which `pscluster.launch` runs the launcher.

Its arguments are a file's descriptor and the caller's process id. The file holds the options as a line of
JSON, and gets the answer as a second line.
"""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

from pscluster.common.errors import InputError, JobFailed
from pscluster.common.process.imports import never_collected
from pscluster.deploy.options import LaunchOptions
from pscluster.deploy.stop_signals import die_with
from pscluster.worker.tools.terminal import plain, set_up_output


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    with never_collected():
        from pscluster.deploy.launch.main import launch

    request |= {name: Path(request[name]) for name in ("hosts", "out") if request[name]}
    try:
        status, result = launch(LaunchOptions(**request))
    except (InputError, JobFailed) as error:
        return {"error": plain(error), "bad_input": isinstance(error, InputError)}
    if result["state"] != "failed":
        return result
    reason = f"{result['reason']}; the logs are in {Path(result['out'], 'logs')}"
    return {"error": plain(reason), "bad_input": status == 2}


def main() -> None:
    descriptor, caller = map(int, sys.argv[1:])
    os.set_inheritable(descriptor, False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # The caller's thread may have blocked or ignored some.
    for number in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    die_with(caller, "ps-launch", signal.SIGTERM)
    set_up_output()
    with open(descriptor, "r+", encoding="ascii") as letter:
        answer = _answer(json.load(letter))
        letter.write("\n" + json.dumps(answer))


if __name__ == "__main__":
    main()
