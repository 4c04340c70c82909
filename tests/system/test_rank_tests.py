"""The results that tests/support/rank_tests.py gives, for ranks that pass, fail, crash and hang."""

import shutil

import pytest
import rank_tests
from jobs import ROOT
from rank_tests import GoogleTests, Job, PytestFiles, Result

TESTS = """
import os, time, pytest
ON_RANK_1 = os.environ["RANK"] == "1"

@pytest.mark.parametrize("case", [0, 1])
def test_passes(case): pass

@pytest.mark.parametrize("case", [0, 1])
def test_fails(case): assert not (case and ON_RANK_1), "the reason"

@pytest.mark.parametrize("case", [0, 1])
def test_crashes(case): case and ON_RANK_1 and os._exit(9)

def test_hangs(): time.sleep(600)
def test_skips(): pytest.skip("not here")
def test_fails_at_exit(): __import__("atexit").register(os._exit, 9)
"""


@pytest.fixture
def run_job(tmp_path, start):
    (tmp_path / "test_toy.py").write_text(TESTS)
    shutil.copy(ROOT / "tests" / "support" / "rank_reports.py", tmp_path / "conftest.py")
    job = Job(PytestFiles())
    job.suite.paths["toy"] = tmp_path / "test_toy.py"

    def launch(command, variables):
        variables |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
        return [start(*command, env=variables | {"RANK": rank}, cwd=tmp_path) for rank in range(2)]

    def run(*tests):
        names = [f"toy.test_{test}" for test in tests]
        while len(job.results) < len(names):
            job.run(names, 2, launch, tmp_path / f"job{job.launches}")
        return job.launches, *(job.results[name] for name in names)

    return run


def test_a_failure_names_its_rank_and_case_and_later_tests_run_in_a_new_job(run_job):
    launches, skips, fails, passes = run_job("skips", "fails", "passes")
    assert (launches, skips.outcome, fails.outcome, passes.outcome) == (2, "skipped", "failed", "passed")
    assert fails.text.startswith("Rank 1 failed:\ntest_fails[1]")
    assert "the reason" in fails.text


def test_a_crash_fails_the_tests_that_had_not_passed(run_job):
    launches, passes, crashes, skips = run_job("passes", "crashes", "skips")
    assert (launches, passes.outcome, crashes.outcome, skips.outcome) == (1, "passed", "failed", "failed")
    assert crashes.text.startswith("Rank 1 did not finish")
    assert "status [0, 9]" in skips.text


def test_a_crash_at_exit_fails_the_last_test(run_job):
    assert run_job("fails_at_exit")[1].outcome == "failed"


def test_a_hang_fails_the_tests_that_had_not_passed(run_job, monkeypatch):
    monkeypatch.setattr(rank_tests, "PATIENCE", 0.1)
    launches, *results = run_job("hangs", "passes")
    assert launches == 1
    assert [(one.outcome, "did not end within" in one.text) for one in results] == [("failed", True)] * 2


def test_google_test_s_output_is_read_by_rank():
    lines = ["[0] [ RUN      ] A.B", "[1] [ RUN      ] A.B", "[1] a.cpp:3: Failure", "[0] [       OK ] A.B (1 ms)"]
    lines += ["[1] [  FAILED  ] A.B (1 ms)", "[0] [ RUN      ] A.C", ""]
    assert list(GoogleTests("").results(None, "\n".join(lines))) == [
        ("A.B", 0, Result("passed")),
        ("A.B", 1, Result("failed", "a.cpp:3: Failure\n")),
    ]
