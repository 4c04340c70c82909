"""Seeded faults against an elastic job on test hosts."""

import contextlib
import os
import random
import signal
import time

from clusters import Cluster, commits
from ignite_nodes import Ignite
from jobs import PATIENCE, is_running, run, wait_until
from safetensors.torch import load_file

import torch

AGENTS, NODES = 4, 3
STEPS_PER_EPOCH = 9


class Chaos:
    def __init__(self, start, make_hosts, folder, seed, closed=()):
        self.random, self.folder, self.seen = random.Random(seed), folder, set()
        self.hosts = make_hosts(AGENTS + NODES)
        for index in closed:
            self.hosts.close(index)
        self.ignite = Ignite(start, folder, range(AGENTS, AGENTS + NODES), self.hosts).start_nodes()
        self.cluster = Cluster(start, folder, self.ignite.url, self.hosts, COVEY_TIMEOUT=2, COVEY_START_TIMEOUT=60)
        self.cluster.add_agents(*range(AGENTS)).desk = AGENTS
        self.late = []

    def signal_tasks(self, index, number):
        for pid in self.cluster.processes_of(index)[1:]:  # Below the shepherd.
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def later(self, action):
        """Faults overlap: each is mended after a while, as others strike."""
        self.late.append((time.monotonic() + self.random.uniform(0.3, 4), action))

    def mend(self, everything=False):
        for entry in [entry for entry in self.late if everything or entry[0] < time.monotonic()]:
            self.late.remove(entry)
            entry[1]()

    def kill(self, index):
        self.signal_tasks(index, signal.SIGKILL)

    def freeze(self, index):
        self.signal_tasks(index, signal.SIGSTOP)
        self.later(lambda: self.signal_tasks(index, signal.SIGCONT))

    def partition(self, index):
        other = (index + self.random.randrange(1, AGENTS)) % AGENTS
        self.hosts.filter(index, self.random.choice(["drop", f"ip saddr {self.hosts.address(other)} drop"]))
        self.later(lambda: self.hosts.heal(index))

    def leave_and_join(self, index):
        agent = self.cluster.agents[index]
        agent.send_signal(self.random.choice([signal.SIGKILL, signal.SIGTERM]))
        self.hosts.heal(index)
        agent.wait()
        self.cluster.add_agents(index)

    def lose_ignite_node(self, _):
        index = self.random.randrange(NODES)
        self.ignite.nodes[index].kill()
        self.ignite.nodes[index].wait()
        self.ignite.start_nodes(index)

    def run(self, faults, epochs, pipelined=False):
        slow, source = self.folder / "slow", self.folder / "source"
        slow.touch()
        source.mkdir()
        loop = ["env", f"PIPELINED={int(pipelined)}", "elastic_loop", epochs]
        job = self.cluster.submit(source, "--min", 2, "--restarts", 1000, "--", *loop, "out", slow)
        attached = self.cluster.attach(job)

        def reached():
            return max(commits(attached.output[-20000:]), default=0)

        attached.wait_for("step 1 of")
        kinds = [self.kill, self.freeze, self.partition, self.leave_and_join, self.lose_ignite_node]
        chosen = kinds + self.random.choices(kinds, [10, 8, 8, 5, 1], k=faults - len(kinds))
        for number, fault in enumerate(chosen, 1):
            print(f"fault {number} of {faults}, at step {reached()}: {fault.__name__}", flush=True)
            for index in range(AGENTS):
                self.seen.update(self.cluster.processes_of(index))
            fault(self.random.randrange(AGENTS))
            time.sleep(self.random.uniform(0, 1.5))
            self.mend()
            if self.random.random() < 0.4:
                before = reached()
                wait_until(lambda: self.mend() or reached() > before, lambda: attached.output[-6000:])  # noqa: B023
        self.mend(everything=True)
        assert reached() < epochs * STEPS_PER_EPOCH, "the job ended before the faults did"
        slow.unlink()
        attached.wait(PATIENCE + epochs)  # The epochs that are left grow with the faults.
        output = attached.finish()

        self.cluster.covey("fetch", job, "fetched")
        alone = run(*loop, self.folder / "undisturbed", timeout=PATIENCE + epochs).stdout
        torch.testing.assert_close(
            *(load_file(self.folder / name / "model.safetensors") for name in ("fetched/out", "undisturbed")),
            atol=1e-9,
            rtol=0,
        )
        assert alone.splitlines()[-1] in output
        wait_until(lambda: not any(self.cluster.processes_of(index) for index in range(AGENTS)))
        wait_until(lambda: not any(map(is_running, self.seen)))
        return output
