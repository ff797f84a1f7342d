"""The memory check of a `ps-node` server or worker, which knows its own host but not the model.

The coordinator knows the model but not the hosts. So it works out the needs with `memory_check.member_needs`
and leaves them in ZooKeeper, and each member holds them against its host before it starts.
"""

import msgspec
import psutil

from pscluster.common.errors import InputError
from pscluster.common.protocol.view import Role
from pscluster.deploy.placement.devices import Devices
from pscluster.worker.tools.terminal import size


class PassNeed(msgspec.Struct, frozen=True):
    """The bytes that one worker needs for passes of so many samples."""

    samples: int
    least: int
    ample: int
    """With allowances and headroom, so that a suggested micro-batch is sure to fit."""


class MemberNeeds(msgspec.Struct, frozen=True):
    parameters: int
    server_bytes: int
    """One server's part, when there are as many as the coordinator waits for."""
    cpu: list[PassNeed]
    gpu: list[PassNeed]
    """These two lists begin with a worker's planned pass, and halve it down to one sample."""
    cpu_share_is_fixed: bool
    """If not, a CPU worker beside a GPU may get next to none of the batch."""


def check_member_fit(
    needs: MemberNeeds, role: Role, gpu: int | None, host: Devices, *, late: bool
) -> str | None:
    """Raises InputError if the member cannot fit. Returns a warning if that depends on its part of the work.

    A member that is `late` joins a job that has begun, so it gets less than the planned part.
    """
    room = host.memory_bytes + psutil.swap_memory().total
    where = f"{host.host} has {size(room)}"
    if role == "server":
        if needs.server_bytes <= room:
            return None
        certain = not late
        problem = (
            f"a server's part of {needs.parameters:,} parameters, with the optimiser's state, needs at least "
            f"{size(needs.server_bytes)}, and {where}; give the coordinator more --servers"
        )
    else:
        passes = needs.cpu if gpu is None else needs.gpu
        if card := next((card for card in host.gpus if card.index == gpu), None):
            if not card.memory_bytes:  # Its driver does not tell.
                return None
            room, where = card.free_bytes, f"GPU {gpu} of {host.host} has {size(card.free_bytes)} free"
        if passes[0].least <= room:
            return None
        if passes[-1].least > room:
            raise InputError(
                f"{needs.parameters:,} parameters need at least {size(passes[-1].least)} even for one sample "
                f"at a time, and {where}; make the model smaller, or run this worker elsewhere"
            )
        certain = not late and (gpu is not None or needs.cpu_share_is_fixed)
        micro = next((need.samples for need in passes if need.ample <= room), 1)
        problem = (
            f"passes of {passes[0].samples:,} samples need at least {size(passes[0].least)}, and {where}; "
            f"give the coordinator --set train.micro_batch={micro}, which takes each batch in several passes"
        )
    if certain:
        raise InputError(problem)
    return f"this {role} may run out of memory: {problem}"
