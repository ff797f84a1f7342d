"""Everything secret about a job, derived from its one secret."""

import hmac
import secrets
from functools import cached_property

import zmq
from zmq.utils import z85

from pscluster.common.protocol.wire import TAG_BYTES


def new_secret() -> str:
    return secrets.token_hex(32)


class Keys:
    """Derives a job's keys from its secret and its id, so two jobs with one secret have different keys."""

    def __init__(self, secret: str, job_id: str) -> None:
        self._root = hmac.digest(secret.encode(), job_id.encode(), "sha256")

    def _derive(self, purpose: bytes) -> bytes:
        return hmac.digest(self._root, purpose, "sha256")

    @property
    def tag(self) -> bytes:
        """Marks the job's messages. It is all that guards a job that is not encrypted."""
        return self._derive(b"tag")[:TAG_BYTES]

    @property
    def registry_password(self) -> str:
        return self._derive(b"registry").hex()

    @property
    def gate(self) -> bytes:
        """Opens the job's gate."""
        return self._derive(b"gate")

    @cached_property
    def listener(self) -> tuple[bytes, bytes]:
        """The public and the secret CURVE key of every listening socket."""
        return self._pair(b"listener")

    @cached_property
    def caller(self) -> tuple[bytes, bytes]:
        """The only CURVE key pair that listening sockets let in."""
        return self._pair(b"caller")

    def _pair(self, purpose: bytes) -> tuple[bytes, bytes]:
        secret = z85.encode(self._derive(purpose))
        return zmq.curve_public(secret), secret
