"""The codecs, by the name that `sync.codec` gives.

Code never compares a codec's name. It looks the codec up and asks what it needs to know, as in
`CODECS[view.sync.codec].packs`. Importing this module loads no kernel.

To add a codec, write a module that defines what `format.RunFormat` lists, and add its line to `CODECS`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Codec:
    """What can be known about a codec without loading its kernels."""

    name: str
    module: str | None
    """The module that defines the packed format, or None if values travel as they are."""
    ratio: float
    """The size of a large tensor when it is packed, as a fraction of its size in float32."""
    chunk_bytes: int
    """The size of a chunk before packing, in a job on several hosts. Small messages let the replies start
    sooner, but each message has a fixed cost, so a codec that packs harder wants larger chunks."""

    @property
    def packs(self) -> bool:
        """Whether pushes and replies are packed, which loses precision."""
        return self.module is not None


CODECS = {
    codec.name: codec
    for codec in (
        Codec("none", None, ratio=1, chunk_bytes=512 << 10),
        Codec("bf16", "pscluster.common.codec.bf16", ratio=1 / 2, chunk_bytes=1 << 20),
        Codec("int8", "pscluster.common.codec.int8", ratio=129 / 512, chunk_bytes=1 << 20),
        Codec("int4", "pscluster.common.codec.int4", ratio=68 / 512, chunk_bytes=1 << 20),
        Codec("onebit", "pscluster.common.codec.onebit", ratio=1 / 28, chunk_bytes=2 << 20),
    )
}
