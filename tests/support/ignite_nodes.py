"""Real nodes of Apache Ignite, on loopback or on test hosts."""

import random
import socket

from jobs import PATIENCE, ROOT

STARTED = "Ignite node started OK"


def three_free_ports():
    """Below the range from which the kernel hands ports out."""
    while True:
        first = random.randrange(11000, 30000)
        try:
            for port in range(first, first + 3):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first


class Ignite:
    """With `hosts`, a node runs on each host of `places`."""

    def __init__(self, start, folder, places, hosts=None, options=()):
        self.start, self.folder, self.hosts, self.options = start, folder, hosts, options
        self.places = list(places)
        self.addresses = [
            f"{hosts.address(place)}:10800" if hosts else f"127.0.0.1:{three_free_ports()}" for place in self.places
        ]
        self.url = "ignite://" + ",".join(self.addresses)
        self.nodes = {}

    def start_nodes(self, *indices):
        for index in indices or range(len(self.addresses)):
            arguments = [self.addresses[index], ",".join(self.addresses), self.folder / f"ignite{index}"]
            command = [ROOT / "tools" / "ignite" / "node", *arguments, "-Ddetection=3000", *self.options]
            self.nodes[index] = self.start(*(self.hosts.on(self.places[index], *command) if self.hosts else command))
        for index in indices or self.nodes:
            self.nodes[index].wait_for(STARTED, seconds=PATIENCE)  # On a busy machine a JVM takes over a minute.
        return self
