"""A plugin for the pytest that runs on each rank of a real job. rank_tests.py starts it, and reads its results."""

import json
import os
from pathlib import Path

import pytest


@pytest.fixture
def folder(request):
    """The same on all ranks."""
    return Path(os.environ["TEST_FOLDER"], request.node.name)


def name_of(item):
    """The cases of a parametrised test share one name."""
    return f"{item.path.stem.removeprefix('test_')}.{item.nodeid.split('[')[0].split('::')[1]}"


def pytest_collection_finish(session):
    if "TEST_REPORTS" in os.environ:
        session.config.pluginmanager.register(Reporter(session.items))


class Reporter:
    """Writes each result at once, so that it survives a crash in a later test."""

    def __init__(self, items):
        self.names = {item.nodeid: name_of(item) for item in items}
        rank = os.environ.get("RANK") or os.environ.get("OMPI_COMM_WORLD_RANK")
        rank = rank or json.loads(os.environ["TF_CONFIG"])["task"]["index"]
        self.path = Path(os.environ["TEST_REPORTS"], f"{rank}.jsonl")

    def pytest_runtest_logreport(self, report):
        if report.passed and report.when != "call":
            return
        name = self.names[report.nodeid]
        text = report.longrepr[2] if report.skipped else f"{report.head_line}\n{report.longreprtext}"
        case = {"test": name, "cases": [*self.names.values()].count(name), "outcome": report.outcome, "text": text}
        with self.path.open("a") as file:
            print(json.dumps(case), file=file)
