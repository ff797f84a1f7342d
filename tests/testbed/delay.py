"""A delay line between two TAP devices, for kernels without netem: `delay.py NEAR FAR SECONDS [BITS DEPTH]`.

With BITS a second, it is also a home router, in which packets queue for up to DEPTH seconds each way.
"""

import contextlib
import fcntl
import heapq
import os
import select
import struct
import sys
import time

SET_INTERFACE, SET_OFFLOAD = 0x400454CA, 0x400454D0
TAP_WITH_VIRTIO_HEADER = 0x0002 | 0x1000 | 0x4000
CHECKSUMS_AND_SEGMENTATION = 0x01 | 0x02
"""Packets of 64 KiB pass whole, so Python keeps up with 1 Gbit/s."""
GRAIN = 0.0005


def open_tap(name, offload):
    descriptor = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(descriptor, SET_INTERFACE, struct.pack("16sH", name.encode(), TAP_WITH_VIRTIO_HEADER))
    fcntl.ioctl(descriptor, SET_OFFLOAD, offload)
    return descriptor


def main(near, far, seconds, bits=None, depth=0.0):
    ends = [open_tap(name, 0 if bits else CHECKSUMS_AND_SEGMENTATION) for name in (near, far)]
    line, packet, free_at = [], memoryview(bytearray(1 << 17)), dict.fromkeys(ends, 0.0)
    print("open", flush=True)
    while True:
        patience = max(GRAIN, line[0][0] - time.monotonic()) if line else None
        for end in select.select(ends, [], [], patience)[0]:
            with contextlib.suppress(BlockingIOError):
                for _ in range(32):
                    size, now = os.readv(end, [packet]), time.monotonic()
                    if free_at[end] <= now + depth:
                        free_at[end] = max(free_at[end], now) + (8 * size / bits if bits else 0)
                        other = ends[end == ends[0]]
                        heapq.heappush(line, (free_at[end] + seconds, other, bytes(packet[:size])))
        while line and line[0][0] <= time.monotonic():
            with contextlib.suppress(OSError):  # The other end is not up yet.
                os.write(*heapq.heappop(line)[1:])


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(float, sys.argv[3:]))
