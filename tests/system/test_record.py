"""The record of a run: the progress line, the report, the trace and TensorBoard's events."""

import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from jobs import ROOT, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

STORED = ROOT / "tests" / "fixtures" / "journal-v1"
LOOP = """
import os, sys, time, torch, covey.torch
strategy, delay, width, dies = sys.argv[1], float(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]
model = torch.nn.Linear(4, width)
settings = {"parameter-server": {"staleness": 1}, "auto": {}, "allreduce": {}}.get(strategy, {"local_steps": 4})
_, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters(), lr=0.1), strategy, **settings)
while optimizer.steps < 20:
    model(torch.ones(4)).square().mean().backward()
    if os.environ["RANK"] == "1":
        time.sleep(delay)
    if optimizer.steps == 10 and os.environ["RANK"] in dies:
        os._exit(3)
    optimizer.set_loss(1 / (1 + optimizer.steps))
    optimizer.step()
    optimizer.zero_grad()
optimizer.log(accuracy=0.75, **{"<script>alert(1)</script>": 2})
"""


def report(folder):
    return json.loads(run("covey", "report", folder, "--json").stdout)


def scalars(folder, name):
    return [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(name)]


def record(folder, *arguments, options=(), status=0):
    run("covey", "run", "-n", 2, "--out", folder, *options, "--", "python", "-c", LOOP, *arguments, status=status)
    return report(folder)


@pytest.fixture(scope="module")
def held_up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held up")
    return folder, record(folder, "auto", 0.1, 3, options=["--trace"])


def test_the_report_names_the_worker_that_the_others_wait_for(held_up):
    _, found = held_up
    quick, slow = found["workers"]
    assert (found["steps"], quick["steps"], slow["steps"]) == (20, 20, 20)
    assert slow["compute"] >= 2
    assert quick["waiting"] > 1 > slow["waiting"]
    assert found["verdict"].startswith(f"The others wait for {slow['worker']}")
    assert "sharded: 2 parameters" in found["plan"]


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.names, self.attributes, self.text = set(), set(), ""
        self.feed(page.read_text())

    def handle_starttag(self, tag, attributes):
        self.names.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_page_needs_nothing_else_and_names_stay_text(held_up):
    page = Tags(held_up[0] / "report.html")
    assert "svg" in page.names
    assert not page.names & {"script", "link", "img"}
    assert not page.attributes & {"src", "href"}
    assert "<script>alert(1)</script>" in page.text


@pytest.mark.slow
def test_a_browser_draws_the_page(held_up, tmp_path):
    sizes = "[...document.querySelectorAll('polyline, .bar')].map(e => e.getBoundingClientRect().width)"
    page = re.sub("<meta http-equiv[^>]*>", "", (held_up[0] / "report.html").read_text())
    (tmp_path / "page.html").write_text(f"{page}<script>document.title = JSON.stringify({sizes})</script>")
    quiet = [
        "--no-sandbox",
        "--no-first-run",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    drawn = run("chromium", "--headless", *quiet, f"--user-data-dir={tmp_path}", "--dump-dom", tmp_path / "page.html")
    loss, _accuracy, _logged, _rate, *bars = json.loads(re.search("<title>(.*?)</title>", drawn.stdout)[1])
    assert loss > 200
    assert len(bars) == 4
    assert min(bars) > 100


SCHEDULED = """
import torch, covey.torch
model = torch.nn.Linear(1, 1)
_, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters(), lr=0.1))
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 333, 0.5)
for x in covey.torch.Loader(torch.zeros(4000, 1), 4):
    model(x).mean().backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
"""


def test_the_report_has_the_rate_at_each_step_and_speed_and_memory(tmp_path):
    run("covey", "run", "--out", tmp_path, "--", "python", "-c", SCHEDULED)
    steps, rates = zip(*scalars(tmp_path, "lr"), strict=True)
    assert len(steps) < 500
    assert np.interp(range(1, 1001), steps, rates) == pytest.approx([0.1 / 2 ** (step // 333) for step in range(1000)])
    found = report(tmp_path)
    assert found["latest"]["samples_per_second"] * found["latest"]["seconds_per_step"] == pytest.approx(4)
    assert 50e6 < found["workers"][0]["peak_memory"] < 5e9
    assert all(
        words in Tags(tmp_path / "report.html").text for words in ("Learning rate", "Samples a second", "Peak memory")
    )


def test_tensorboard_reads_the_events(held_up):
    assert scalars(held_up[0], "loss") == [(step, pytest.approx(1 / step)) for step in range(1, 21)]
    assert scalars(held_up[0], "accuracy") == [(20, 0.75)]


def spans(folder, rank, name):
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    [process] = [event["pid"] for event in events if event["args"].get("name", "").startswith(f"rank {rank} ")]
    return [
        (event["ts"], event["ts"] + event["dur"])
        for event in events
        if (event["pid"], event["name"]) == (process, name)
    ]


def assert_steps_overlap(folder):
    """No rank can end a step before the other has begun it. Clocks are aligned to some milliseconds under load."""
    first, second = (spans(folder, rank, "step") for rank in range(2))
    assert len(first) == len(second) == 20
    for own, other in zip(first, second, strict=True):
        assert max(own[0], other[0]) < min(own[1], other[1]) + 50_000


def test_the_trace_has_all_ranks_on_one_timeline(held_up):
    assert_steps_overlap(held_up[0])
    assert min(end - start for start, end in spans(held_up[0], 1, "backward")) >= 99_000


def test_traffic_is_what_the_links_carried_and_clocks_are_aligned(make_hosts, start, tmp_path):
    hosts = make_hosts(2)
    for index in range(2):
        hosts.cap(index, "100mbit")
    # The second host has been up for a day longer.
    command = ["sh", "-c", 'exec unshare --time --monotonic $((86400 * RANK)) --fork "$@"', "sh", "python", "-c", LOOP]
    variables = {"COVEY_OUT": tmp_path / "run", "COVEY_TRACE": 1}
    for process in hosts.start_ranks(start, *command, "allreduce", 0, 50_000, env=variables):
        process.finish()
    found = report(tmp_path / "run")
    assert [link["bytes"] for link in found["links"]] == [pytest.approx(20 * 250_000 * 4, rel=0.02)] * 2
    assert found["verdict"].startswith("The network limits this run")
    assert_steps_overlap(tmp_path / "run")


@pytest.mark.slow
def test_workers_that_do_not_step_together_are_recorded_with_their_servers(tmp_path):
    found = record(tmp_path, "parameter-server", 0.1, 3, options=["--servers", 1])
    assert [worker["steps"] for worker in found["workers"]] == [20, 20]
    assert "rank 1 " in found["verdict"]
    assert sum("server" in link["to"] for link in found["links"]) == 2


@pytest.mark.slow
def test_a_slow_worker_under_local_sgd_is_named(tmp_path):
    assert "wait for rank 1 " in record(tmp_path, "local-sgd", 0.1, 3)["verdict"]


@pytest.mark.slow
def test_a_federated_job_that_outlives_a_client_has_not_failed(tmp_path):
    assert "failed" not in record(tmp_path, "federated", 0, 3, 1, options=["--min", 1])["verdict"]


@pytest.mark.slow
def test_a_second_fit_of_keras_continues_the_record(tmp_path):
    script = "import keras, numpy, covey.keras; model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])\n"
    script += "model.compile('sgd', 'mse'); covey.keras.distribute(model)\n"
    script += "for _ in range(2): model.fit(numpy.ones((12, 2)), numpy.ones(12), batch_size=4, verbose=0)"
    run("covey", "run", "-n", 2, "--out", tmp_path, "--", "python", "-c", script, env={"KERAS_BACKEND": "torch"})
    assert [step for step, _ in scalars(tmp_path, "loss")] == [3, 6]
    assert report(tmp_path)["steps"] == 6


def test_a_failure_is_on_record(tmp_path):
    found = record(tmp_path, "auto", 0, 3, 1, status=3)
    assert found["verdict"].startswith("The run failed after step 10")
    assert re.search("Failed: .*rank 1 .* has died", found["events"][-1]["text"])


@pytest.mark.slow
def test_a_lost_chief_s_successor_takes_the_record_over(tmp_path):
    found = record(tmp_path, "auto", 0.05, 3, 0, options=["--min", 1, "--restarts", 0])
    assert found["steps"] == 20
    assert re.fullmatch("Went on with rank 0 .* before the change: rank 0 .* has died.*", found["events"][-1]["text"])
    assert not any(event["text"].startswith("Resumed") for event in found["events"])


def test_a_job_file_s_progress_line_names_a_slow_worker_and_its_run_resumes(start, tmp_path):
    (tmp_path / "rows.csv").write_text("".join(f"{row % 7},{row % 7 > 3:d}\n" for row in range(30_000)))
    layers = (
        '[{ type = "linear", units = 512 }, "relu", { type = "linear", units = 512 }, { type = "linear", units = 2 }]'
    )
    (tmp_path / "job.toml").write_text(
        f'[data]\ntrain = "rows.csv"\n[model]\nlayers = {layers}\n[train]\nbatch_size = 900'
    )
    train = ["covey", "train", "job.toml", "-n", 2, "--set", "train.shares=[1, 30]", "--set"]
    job = start(*train, "train.epochs=1000", cwd=tmp_path)
    job.wait_for("% for rank 1 ")
    job.terminate()
    assert re.search(r"loss [\d.]+  \d+ samples/s  [\d:]+ left  waiting \d+% for rank 1 \(.*\)\n", job.finish(143))
    folder = tmp_path / "runs" / "job"
    epochs = len((folder / "metrics.jsonl").read_text().splitlines()) + 2
    run(*train, f"train.epochs={epochs}", cwd=tmp_path)
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert scalars(folder, "test_accuracy") == [(line["step"], pytest.approx(line["test_accuracy"])) for line in lines]
    assert [event["text"].split()[0] for event in report(folder)["events"]] == ["Started", "Resumed"]


def test_a_stored_journal_opens_whole_even_with_half_a_line(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    found = report(tmp_path)
    assert (found["steps"], found["latest"]["accuracy"], len(found["workers"]), len(found["links"])) == (20, 0.75, 2, 2)
    assert found["events"][-1]["text"].startswith("Went on with")
    with (tmp_path / "run.jsonl").open("a") as journal:
        journal.write('{"kind":"scal')
    assert report(tmp_path) == found


def test_a_run_from_before_there_were_journals(tmp_path):
    shutil.copy(ROOT / "tests" / "fixtures" / "run-v1" / "run" / "metrics.jsonl", tmp_path)
    assert "train_loss" in report(tmp_path)["latest"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "holds no record of a run"),
        ("[" * 10**5, "holds no line"),
        ('{"kind":"start","time":1,"version":2}', "newer Covey"),
    ],
    ids=["none", "nested", "newer"],
)
def test_what_is_no_record_is_refused(tmp_path, text, words):
    if text:
        (tmp_path / "run.jsonl").write_text(text)
    assert words in run("covey", "report", tmp_path, status=1).stderr
