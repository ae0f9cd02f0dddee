"""A port on which several fronts listen. The kernel spreads connections over their sockets."""

import socket

from headway.server import BACKLOG, listen


class SharedPort:
    def __init__(self, host: str, port: int, flag: str) -> None:
        with listen(host, port, flag) as alone:  # or it would share with another server, in silence
            self._family, self.address = alone.family, alone.getsockname()
        self._held = self.bind(listens=False)  # keeps the port ours while no front has it

    def bind(self, *, listens: bool) -> socket.socket:
        """A socket for one front. It gets no connections before it listens, or after it closes."""
        bound = socket.socket(self._family)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if self._family == socket.AF_INET6:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        bound.bind(self.address)
        if listens:
            bound.listen(BACKLOG)
        return bound
