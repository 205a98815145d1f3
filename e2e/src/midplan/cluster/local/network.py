"""Gives each cluster a /16 of the loopback range to itself.

127.C.0.1 is the host, 127.C.N.1 is node N, and the rest of 127.C.N.0/24 is for that node's pods.
"""

import random
import socket
from contextlib import ExitStack
from dataclasses import dataclass

from midplan.base.errors import MidplanError

MAX_NODES = 254


@dataclass(frozen=True)
class Network:
    number: int

    @property
    def host(self) -> str:
        return self.node(0)

    def node(self, index: int) -> str:
        return f"127.{self.number}.{index}.1"

    def free_ports(self, count: int) -> list[int]:
        """Finds unused ports. Another program may hold the standard ones on every address."""
        with ExitStack() as stack:
            servers = [socket.create_server((self.host, 0)) for _ in range(count)]
            return [stack.enter_context(server).getsockname()[1] for server in servers]


def claim_network() -> tuple[Network, socket.socket]:
    """Reserves a free range for as long as the returned socket is open.

    The name of an abstract Unix socket makes a good lock: every user of this loopback interface
    sees it, and it is freed when its holder dies.
    """
    for number in random.SystemRandom().sample(range(16, 255), 239):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0midplan-network-{number}")
        except OSError:
            claim.close()
        else:
            return Network(number), claim
    raise MidplanError("no loopback range is free for another local cluster. Stop one first")
