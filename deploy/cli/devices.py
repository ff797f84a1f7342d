"""`ps-devices`"""

from pathlib import Path
from typing import Annotated

import typer

from pscluster.deploy.cli import VERSION, run
from pscluster.deploy.options import Ssh


def command(
    hosts: Annotated[Path | None, typer.Option(metavar="FILE", help="Ask these hosts, over ssh.")] = None,
    ssh: Ssh = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list, one entry a host.")] = False,
    version: Annotated[bool, VERSION] = False,
) -> None:
    """List the GPUs, cores and memory of this machine, of --hosts, or of a Slurm allocation's nodes.

    Exit status: 0, or 2 if a host has a problem; the others are listed all the same.
    """
    import msgspec

    from pscluster.deploy.hosts.preflight import find_hosts, look_at, report
    from pscluster.deploy.placement.devices import describe, look
    from pscluster.worker.tools.terminal import plain, tell

    entries = find_hosts(hosts, ssh)
    surveys = look_at(entries, hosts, ssh, tell)
    found = [msgspec.structs.replace(s.facts.devices, host=s.entry.label) for s in surveys if s.facts]
    found = found if entries else [look()]
    print(msgspec.json.encode(found).decode() if as_json else plain(describe(found)), flush=True)
    report(surveys)


def main() -> None:
    run(command)


if __name__ == "__main__":
    main()
