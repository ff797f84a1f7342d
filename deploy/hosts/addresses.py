"""This machine's addresses: which it has, whether it can listen on one, and whether it reaches ZooKeeper."""

import contextlib
import ipaddress
import socket
from urllib.parse import urlsplit

from pscluster.common.errors import InputError

REACH_SECONDS = 3.0


def resolve(name: str) -> list[str]:
    """Returns the addresses of a host name, IPv4 first, or none if it is unknown."""
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        return []
    return [str(route[4][0]) for route in sorted(found, key=lambda route: route[0])]


def card_megabits(address: str | None) -> int:
    """Returns the speed of the card that has this address, or 0 if it is not known."""
    import psutil

    with contextlib.suppress(OSError, KeyError):
        for card, found in psutil.net_if_addrs().items():
            if any(own.address == address for own in found):
                return int(psutil.net_if_stats()[card].speed)
    return 0


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def is_own(address: str) -> bool:
    try:
        socket.create_server(
            (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
        ).close()
    except OSError:
        return False
    return not ipaddress.ip_address(address).is_unspecified


def check_listening(address: str, port: int, place: str, cure: str) -> str:
    """Returns `address` as a number, since ZeroMQ listens on no names."""
    try:
        family, _, _, _, target = min(socket.getaddrinfo(address, port, type=socket.SOCK_STREAM))
        socket.create_server(target, family=family).close()
    except (OSError, UnicodeError) as error:
        why = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        where = f"{address!r} port {port}" if port else repr(address)
        raise InputError(f"{place}: cannot listen on {where}: {why}; {cure}") from None
    return str(target[0])


def check_status(address: str, port: int, place: str) -> None:
    check_listening(address, port, place, "change cluster.status_address or cluster.status_port")


def own_address(wanted: str) -> str:
    """Returns the numeric address that `wanted` names: itself, a network card's, or a host name's.

    Raises InputError.
    """
    import psutil

    cards = {
        card: [a.address for a in sorted(addresses) if a.family in (socket.AF_INET, socket.AF_INET6)]
        for card, addresses in psutil.net_if_addrs().items()
    }
    for address in cards[wanted] if wanted in cards else resolve(wanted):
        if is_own(address):
            return address
    has = ", ".join(f"{addresses[0]} ({card})" for card, addresses in cards.items() if addresses)
    raise InputError(f"{wanted} is not an address of {socket.gethostname()}; choose one of {has}")


def zookeeper_problem(servers: str) -> str | None:
    """Returns why no server can be reached, or None if one can. `check_address` has passed `servers`."""
    why = ""
    for server in servers.partition("/")[0].split(","):
        try:
            parts = urlsplit(f"//{server.strip()}")
            socket.create_connection((parts.hostname or "?", parts.port or 2181), REACH_SECONDS).close()
        except OSError as error:
            why = error.strerror or str(error)
        else:
            return None
    return (
        f"cannot reach ZooKeeper at {servers} ({why}); start it, and give an address that every host reaches"
    )
