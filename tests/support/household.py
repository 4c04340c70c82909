"""Test hosts with a user who is not root, has a home on each, and has nothing of the checkout."""

import os
import shlex
import shutil
from pathlib import Path

from jobs import run

USER = 54321
CONFIG = "StrictHostKeyChecking no\nLogLevel ERROR\n"


class Household:
    """The user can read `folder`, and so run the Python in `python_folder` and install from `wheels`."""

    def __init__(self, hosts, start, folder, python_folder, wheels):
        self.hosts, self.folder = hosts, folder
        self.path = f"{python_folder}:/usr/bin:/bin"
        key = folder / "key"
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        for index in range(hosts.count):
            self.furnish(self.home(index), key, wheels)
        for index in range(hosts.count):
            entry = f"user:*:{USER}:{USER}::{self.home(index)}:/bin/bash\n"
            (folder / f"passwd-{index}").write_text(Path("/etc/passwd").read_text() + entry)
            settings = folder / f"sshd-{index}"
            settings.write_text(f"HostKey {key}\nStrictModes no\nPidFile none\nSetEnv PATH={self.path}\n")
            script = f"mount -t tmpfs run /run && mkdir /run/sshd && exec {shutil.which('sshd')} -D -e -f {settings}"
            start(*self.with_account(index, "sh", "-c", script)).wait_for("listening")

    @staticmethod
    def furnish(home, key, wheels):
        files = {
            ".ssh/id_ed25519": key.read_text(),
            ".ssh/authorized_keys": key.with_suffix(".pub").read_text(),
            ".ssh/config": CONFIG,
            # Test hosts reach no index, so a folder stands in for one.
            ".config/uv/uv.toml": f'no-index = true\nfind-links = ["{wheels}"]\n',
            ".config/pip/pip.conf": f"[global]\nno-index = true\nfind-links = {wheels}\n",
        }
        for name, text in files.items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).write_text(text)
            (home / name).chmod(0o600)
        give_to_user(home)

    def home(self, index):
        return self.folder / f"home{index}"

    def with_account(self, index, *command):
        """The other hosts' homes are hidden, or a path from one host would work on another."""
        others = [shlex.quote(str(self.home(other))) for other in range(self.hosts.count) if other != index]
        bind = "".join(f"mount -t tmpfs -o ro hidden {home} && " for home in others)
        bind += 'mount --bind "$0" /etc/passwd && exec "$@"'
        return self.hosts.on(index, "sh", "-c", bind, self.folder / f"passwd-{index}", *command)

    def shell(self, index, script):
        """The command with which the user runs `script` on that host."""
        become = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]
        fresh = ["env", "-i", f"--chdir={self.home(index)}", f"HOME={self.home(index)}", f"PATH={self.path}"]
        return self.with_account(index, *become, *fresh, "bash", "-ec", script)


def give_to_user(folder):
    for path in (folder, *folder.rglob("*")):
        os.lchown(path, USER, USER)
