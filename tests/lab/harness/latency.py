"""Delays the frames between members in user space, since the lab's kernel may lack netem.

The members' ports of the `wan` bridge are isolated from each other, and this process relays their frames instead.
"""

import selectors
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

SOL_PACKET, PACKET_VNET_HDR, PACKET_IGNORE_OUTGOING, SO_RCVBUFFORCE, ETH_P_ALL = 263, 15, 23, 33, 3
# With this header, frames keep their offloaded checksums and segmentation.
VNET_HEADER_BYTES = 10
MAX_FRAME_BYTES = 1 << 17


def set_isolation(indexes: Iterable[int], state: str) -> None:
    for index in indexes:
        # The link of a destroyed member is gone.
        command = ["ip", "link", "set", f"wan-{index}", "type", "bridge_slave", "isolated", state]
        subprocess.run(command, capture_output=True, check=False)


@contextmanager
def delay_links(indexes: list[int], round_trip_seconds: float) -> Iterator[None]:
    """Adds `round_trip_seconds` between the clusters with `indexes`. The S3 server stays at no distance."""
    arguments = [str(round_trip_seconds / 2), *map(str, indexes)]
    with subprocess.Popen(["setpriv", "--pdeathsig=KILL", sys.executable, "-m", __name__, *arguments]) as relay:
        try:
            set_isolation(indexes, "on")
            yield
        finally:
            set_isolation(indexes, "off")
            relay.kill()


def open_port(index: int) -> socket.socket:
    port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    port.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    port.setsockopt(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)
    port.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 16 << 20)
    port.bind((f"wan-{index}", ETH_P_ALL))
    port.setblocking(False)
    return port


def relay_frames(indexes: list[int], delay_seconds: float) -> None:
    # start-cluster.sh writes the decimal index as the last byte of the address.
    ports = {bytes.fromhex(f"0200000001{index}"): open_port(index) for index in indexes}
    queue: deque[tuple[float, socket.socket, bytes]] = deque()
    # Unlike epoll, select has a resolution below a millisecond.
    selector = selectors.SelectSelector()
    for port in ports.values():
        selector.register(port, selectors.EVENT_READ, port)
    while True:
        for key, _ in selector.select(max(0, queue[0][0] - time.monotonic()) if queue else None):
            with suppress(OSError):
                frame = key.data.recv(MAX_FRAME_BYTES)
                address = frame[VNET_HEADER_BYTES : VNET_HEADER_BYTES + 6]
                is_multicast = address[0] & 1
                for port_address, port in ports.items():
                    if port is not key.data and (is_multicast or port_address == address):
                        queue.append((time.monotonic() + delay_seconds, port, frame))
        while queue and queue[0][0] <= time.monotonic():
            _, port, frame = queue.popleft()
            with suppress(OSError):
                port.send(frame)


if __name__ == "__main__":
    relay_frames([int(index) for index in sys.argv[2:]], float(sys.argv[1]))
