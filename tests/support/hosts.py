"""Test hosts: network namespaces on a bridge of their own, each with its own name, /etc/hosts and small /dev/shm."""

import os
import shutil

from jobs import rank_variables, run

PORT = 29500
DEVICES = ("eth0", "enp3s0", "wlan1")
ENTER = (
    'hostname "$1" && mount --bind "$2" /etc/hosts && mount -t tmpfs -o size=1m shm /dev/shm && shift 2 && exec "$@"'
)


class Hosts:
    def __init__(self, count, folder, families=(4,)):
        self.count, self.folder, self.families = count, folder, families
        self.prefix = f"covey-{os.urandom(4).hex()}"

    def address(self, index, family=None):
        return f"10.78.0.{index + 1}" if (family or self.families[0]) == 4 else f"fd78::{index + 1}"

    def create(self):
        self.folder.mkdir()
        switch = f"{self.prefix}-switch"
        run("ip", "netns", "add", switch)
        run("ip", "-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        for index in range(self.count):
            space, device = f"{self.prefix}-{index}", DEVICES[index % 3]
            run("ip", "netns", "add", space)
            run("ip", "-n", space, "link", "add", device, "type", "veth", "peer", f"p{index}", "netns", switch)
            run("ip", "-n", switch, "link", "set", f"p{index}", "master", "bridge0", "up")
            for family in self.families:
                options = ["/24"] if family == 4 else ["/64", "nodad"]
                address = self.address(index, family) + options[0]
                run("ip", "-n", space, "addr", "add", address, "dev", device, *options[1:])
            for link in (device, "lo"):
                run("ip", "-n", space, "link", "set", link, "up")
            # As Debian sets a machine up: its own name leads to a loopback address.
            names = ["127.0.0.1 localhost", "::1 localhost", f"127.0.1.1 host{index}"]
            others = [other for other in range(self.count) if other != index]
            names += [f"{self.address(other, family)} host{other}" for other in others for family in self.families]
            (self.folder / f"hosts-{index}").write_text("\n".join(names) + "\n")

    def remove(self):
        for name in ["switch", "router", *range(self.count)]:
            run("ip", "netns", "del", f"{self.prefix}-{name}", status=None)

    def on(self, index, *command):
        enter = ["unshare", "--uts", "sh", "-c", ENTER, "sh", f"host{index}", self.folder / f"hosts-{index}"]
        return ["ip", "netns", "exec", f"{self.prefix}-{index}", *enter, *command]

    def start_ranks(self, start, *command, address="host0", env=None):
        variables = {"COVEY_KEY": "secret", **(env or {})}
        return [
            start(*self.on(rank, *command), env=rank_variables(rank, self.count, PORT, address) | variables)
            for rank in range(self.count)
        ]

    def cap(self, index, rate):
        """What reaches that host."""
        limit = ["root", "tbf", "rate", rate, "burst", "128kb", "latency", "50ms"]
        run("tc", "-n", f"{self.prefix}-switch", "qdisc", "replace", "dev", f"p{index}", *limit)

    def filter(self, index, rules):
        table = f"table inet test {{ chain input {{ type filter hook input priority 0; iif lo accept; {rules}; }}; }}"
        run(*self.on(index, "nft", table))

    def heal(self, index):
        run(*self.on(index, "nft", "add table inet test; delete table inet test"))

    def close(self, index, *, but=(), to=None):
        """That host accepts only ssh and these ports. The first may lead `to` another port, as through a router."""
        rule = f"tcp flags & (syn|ack) == syn tcp dport != {{ {', '.join(map(str, [22, *but]))} }} drop"
        chains = f"chain early {{ type filter hook prerouting priority -300; iif lo accept; {rule}; }};"
        if to:
            chains += f"chain router {{ type nat hook prerouting priority 0; tcp dport {but[0]} redirect to {to}; }};"
        run(*self.on(index, "nft", f"table inet firewall {{ {chains} }}"))

    def put_behind_nat(self, index):
        """A router takes that host's address, and forwards only ssh to it."""
        router, space = f"{self.prefix}-router", f"{self.prefix}-{index}"
        run("ip", "netns", "add", router)
        run("ip", "-n", space, "link", "set", DEVICES[index % 3], "netns", router, "name", "wan")
        run("ip", "-n", router, "link", "add", "lan", "type", "veth", "peer", "wlan0", "netns", space)
        ends = [(router, "wan", self.address(index)), (router, "lan", "192.168.7.1"), (space, "wlan0", "192.168.7.2")]
        for where, device, address in ends:
            run("ip", "-n", where, "addr", "add", f"{address}/24", "dev", device)
            run("ip", "-n", where, "link", "set", device, "up")
        run("ip", "-n", space, "route", "add", "default", "via", "192.168.7.1")
        chains = "chain out { type nat hook postrouting priority 100; oif wan masquerade; };"
        chains += "chain in { type nat hook prerouting priority -100; iif wan tcp dport 22 dnat to 192.168.7.2; };"
        chains += "chain guard { type filter hook input priority 0; iif wan meta l4proto tcp drop; };"
        run("ip", "netns", "exec", router, "nft", f"table ip router {{ {chains} }}")
        run("ip", "netns", "exec", router, "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")

    def home(self, index):
        return self.folder / f"home{index}"

    def start_sshd(self, start):
        """Returns the variables with which a launcher on these hosts reaches them all."""
        key = self.folder / "key"
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        for index in range(self.count):
            self.home(index).mkdir()
            settings = self.folder / f"sshd-{index}"
            settings.write_text(
                f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none\nUsePAM yes\n"
                f'ForceCommand cd {self.home(index)} && eval "$SSH_ORIGINAL_COMMAND"\n'
            )
            script = f"mount -t tmpfs run /run && mkdir /run/sshd && exec {shutil.which('sshd')} -D -e -f {settings}"
            start(*self.on(index, "sh", "-c", script)).wait_for("listening")
        options = "-o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR"
        return {"COVEY_SSH": f"ssh -F none -i {key} {options}"}


FAKE_SSH = """
while [ "$1" != -- ]; do [ "$1" = -G ] && echo hostname 127.0.0.1 && exit; shift; done
[ -e "$homes/$2.down" ] && echo "ssh: connect to host $2 port 22: No route to host" >&2 && exit 255
mkdir -p "$homes/$2" && cd "$homes/$2" && echo "a login script's greeting"
exec env -i PATH="$PATH" HOME="$PWD" $(cat "$homes/$2.env" 2>/dev/null) sh -c "$3"
"""


class LoopbackHosts:
    """A stand-in for ssh that needs no root. Each host is a home folder on this one, with a clean environment."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        (folder / "ssh").write_text(f"homes={folder}{FAKE_SSH}")
        self.variables = {"COVEY_SSH": f"sh {folder / 'ssh'}"}

    def copy_on(self, host):
        [copy] = [path for path in self.folder.glob(f"{host}/.cache/covey/sync/*") if not path.suffix]
        return copy

    def down_mark(self, host):
        """While that file exists, the host refuses new connections."""
        return self.folder / f"{host}.down"

    def set_own(self, host, setting):
        (self.folder / f"{host}.env").write_text(setting)
