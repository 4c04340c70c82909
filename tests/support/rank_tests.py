"""Makes each test that runs on every rank of a job an item of its own in the outer pytest run.

The selected tests of one job run together, when the first of them is reached. The others only look up their results.
"""

import ast
import functools
import json
import re
import subprocess
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest
from jobs import PATIENCE, PYTEST, ROOT, run

# A failure leaves the ranks out of step, so the tests after it run in a new job. This limits the time that takes.
MOST_LAUNCHES = 5


class Result(NamedTuple):
    outcome: str  # "passed", "skipped" or "failed".
    text: str = ""


class PytestFiles:
    """Files of tests/ranks, by their names without `test_`. A test's name is like `training.test_clipping`."""

    def __init__(self, *names, folder="ranks", python="python"):
        self.paths, self.python = {name: ROOT / "tests" / folder / f"test_{name}.py" for name in names}, python

    @functools.cached_property
    def names(self):
        """The files are parsed, since importing them would load a framework and join a job."""
        return [
            f"{name}.{node.name}"
            for name, path in self.paths.items()
            for node in ast.parse(path.read_text()).body
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name.startswith(("test", "Test"))
        ]

    def command(self, names):
        return [self.python, *PYTEST, *(f"{self.paths[file]}::{test}" for file, test in (n.split(".") for n in names))]

    def results(self, folder, output):
        """Yields the name, the rank and the result of each test that has ended. rank_reports.py writes them."""
        for path in folder.glob("*.jsonl"):
            cases = defaultdict(list)
            for line in path.read_text().split("\n")[:-1]:  # A crash may have cut the last line short.
                case = json.loads(line)
                cases[case["test"], case["cases"]].append(Result(case["outcome"], case["text"]))
            for (name, count), results in cases.items():
                result = min(results, key=lambda one: ["failed", "passed", "skipped"].index(one.outcome))
                if result.outcome == "failed" or len(results) == count:
                    yield name, int(path.stem), result


class GoogleTests:
    """A GoogleTest program, which `covey run` must start. A test's name is like `Rules.Adam`."""

    def __init__(self, program):
        self.program = program

    @functools.cached_property
    def names(self):
        listing = run(self.program, "--gtest_list_tests").stdout
        suites = re.findall(r"^(\S+\.)(?: +#.*)?\n((?:  .*\n)+)", listing, re.MULTILINE)
        assert suites, listing
        return [suite + line.split()[0] for suite, tests in suites for line in tests.splitlines()]

    def command(self, names):
        return [self.program, "--gtest_fail_fast", "--gtest_color=no", f"--gtest_filter={':'.join(names)}"]

    def results(self, folder, output):
        """They come from the output, since GoogleTest writes no report if the program crashes."""
        outputs = defaultdict(str)
        for rank, line in re.findall(r"^(?:\[(\d+)\] )?(.*\n)", output, re.MULTILINE):
            outputs[int(rank or 0)] += line
        outcomes = {"OK": "passed", "SKIPPED": "skipped", "FAILED": "failed"}
        for rank, own in outputs.items():
            for name, text, word in re.findall(r"\[ RUN +\] (\S+)\n(.*?)\[ +(OK|SKIPPED|FAILED) +\] \1", own, re.S):
                yield name, rank, Result(outcomes[word], text)


@dataclass(eq=False)
class Job:
    """One configuration of a suite, and the results that it has given so far."""

    suite: PytestFiles | GoogleTests
    results: dict[str, Result] = field(default_factory=dict)
    launches: int = 0

    def run(self, selected, ranks, launch, folder):
        """Runs those of the selected tests that have no result yet, and gives at least the first of them one."""
        names = [name for name in selected if name not in self.results]
        self.launches += 1
        folder.mkdir()
        processes = launch(self.suite.command(names), {"TEST_FOLDER": folder, "TEST_REPORTS": folder})
        has_hung = not have_ended(processes)
        output = "\n".join(process.output for process in processes)
        statuses = [process.returncode for process in processes]
        ending = f"did not end within {PATIENCE} s" if has_hung else f"ended with status {statuses}"
        details = f"The job {ending}. Its output:\n{output}"
        by_name = defaultdict(dict)
        for name, rank, result in self.suite.results(folder, output):
            by_name[name][rank] = result

        for at, name in enumerate(names):
            results = dict(sorted(by_name[name].items()))
            failures = [f"Rank {rank} failed:\n{one.text}" for rank, one in results.items() if one.outcome == "failed"]
            if len(results) == ranks and not failures:
                self.results[name] = min(results.values(), key=lambda one: one.outcome == "skipped")
                continue
            unfinished = [f"Rank {rank} did not finish {name}." for rank in range(ranks) if rank not in results]
            self.results[name] = Result("failed", "\n".join([*failures, *unfinished, details]))
            if has_hung or not failures or self.launches == MOST_LAUNCHES:
                for later in names[at + 1 :]:
                    self.results[later] = Result("failed", f"The job stopped earlier, in {name}.\n{details}")
            return
        if has_hung or any(statuses):
            self.results[names[-1]] = Result("failed", f"The job failed after this test, its last.\n{details}")


def have_ended(processes):
    deadline = time.monotonic() + PATIENCE
    try:
        for process in processes:
            process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        for process in processes:
            process.terminate()  # Unlike SIGKILL, this lets a launcher end its ranks.
        time.sleep(1)
        return False
    return True


class RankTest(NamedTuple):
    job: Job
    name: str

    def check(self, items, ranks, launch, folder):
        """`items` are all that pytest has selected."""
        tests = [item.callspec.params.get("rank_test") for item in items if hasattr(item, "callspec")]
        selected = [test.name for test in tests if test and test.job is self.job]
        while self.name not in self.job.results:
            self.job.run(selected, ranks, launch, folder / f"job{self.job.launches}")
        outcome, text = self.job.results[self.name]
        if outcome == "failed":
            pytest.fail(text, pytrace=False)
        if outcome == "skipped":
            pytest.skip(text)


def per_test(suite, fast=(), slow=()):
    """Cases for `parametrize`: `rank_test` and then a configuration's values, for each test in each configuration."""
    cases = []
    for values in [*fast, *slow]:
        job, marks = Job(suite), [] if values in fast else [pytest.mark.slow]
        for name in suite.names:
            label = "-".join(map(str, [*values, name]))
            cases.append(pytest.param(RankTest(job, name), *values, id=label, marks=marks))
    return cases
