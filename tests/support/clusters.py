"""A standing cluster of real agents, on loopback or on test hosts."""

import json
import re
from collections import defaultdict

from jobs import descendants, free_port, run, wait_until


class Cluster:
    """With no `url`, agent 0 serves the embedded store. With `hosts`, agent i runs on host i, and so does `covey`."""

    def __init__(self, start, folder, url=None, hosts=None, **variables):
        self.start, self.folder, self.hosts = start, folder, hosts
        self.port = None if url else free_port()
        self.url = url or f"covey://{hosts.address(0) if hosts else '127.0.0.1'}:{self.port}"
        self.variables = {"COVEY_KEY": "secret", "COVEY_HOME": folder / "user", **variables}
        self.agents = {}
        self.desk = 0

    def on(self, index, *command):
        return self.hosts.on(index, *command) if self.hosts else command

    def home(self, index):
        return self.folder / f"agent{index}"

    def add_agents(self, *indices, cores=1):
        for index in indices:
            where = ["--port", self.port] if self.port and index == 0 else ["--cluster", self.url]
            command = self.on(index, "covey", "agent", "--name", f"node{index}", "--cores", cores, *where)
            self.agents[index] = self.start(*command, env=self.variables | {"COVEY_HOME": self.home(index)})
        for index in indices:
            self.agents[index].wait_for("offers")
        return self

    def command(self, verb, *arguments):
        return self.on(self.desk, "covey", verb, "--cluster", self.url, *arguments)

    def covey(self, verb, *arguments, status=0, **variables):
        return run(*self.command(verb, *arguments), env=self.variables | variables, status=status, cwd=self.folder)

    def listing(self, verb, *arguments):
        return [json.loads(line) for line in self.covey(verb, "--json", *arguments).stdout.splitlines()]

    def submit(self, *arguments):
        return self.covey("submit", *arguments).stdout.strip()

    def attach(self, job):
        return self.start(*self.command("attach", job), env=self.variables)

    def job(self, job):
        return next(found for found in self.listing("ps", "--all") if found["id"] == job)

    def wait_for_state(self, job, state):
        wait_until(lambda: self.job(job)["state"] == state, lambda: self.job(job))

    def processes_of(self, index):
        return descendants(self.agents[index].pid)


def commits(output):
    """By step, the rows that each worker says it has committed, and how many workers there were."""
    steps = defaultdict(list)
    for step, size, rows in re.findall(r"step (\d+) of (\d+) rows ?([\d ]*)", output):
        steps[int(step)].append((int(size), [int(row) for row in rows.split()]))
    return steps


def rows_by_step(output):
    return {step: sorted(row for _, rows in shares for row in rows) for step, shares in commits(output).items()}
