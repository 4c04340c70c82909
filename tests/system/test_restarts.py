"""What `covey run --min` does about failures that no elastic loop absorbs, and about hosts that go away."""

import re
import shutil

import pytest
from hosts import LoopbackHosts
from jobs import run, wait_until

PATIENT = {"COVEY_START_TIMEOUT": 3000}  # A test would time out before any rank gave up waiting for another.


@pytest.mark.parametrize(("deaths", "status"), [(1, 0), (2, 7)])
def test_a_rank_that_dies_at_import_restarts_the_job_at_once(tmp_path, deaths, status):
    dies = f'echo x >>starts; [ $(wc -l <starts) -gt {deaths} ] || {{ echo "no such module" >&2; exit 7; }}'
    script = f"if [ $RANK = 1 ]; then {dies}; fi; exec probe sum 8"
    words = ["covey", "run", "-n", 3, "--min", 2, "--restarts", 1, "--", "sh", "-c", script]
    done = run(*words, env=PATIENT, cwd=tmp_path, status=status)
    assert len(re.findall(r"rank 1 \(.*\) failed with status 7; all tasks start again", done.stderr)) == 1
    assert done.stdout.count("ready") == (0 if status else 3)
    assert done.stderr.endswith("[1] no such module\n") == (status != 0)


def test_a_job_that_cannot_train_elastically_restarts_whole_with_its_servers(tmp_path):
    dies = "[ $RANK = 1 ] && mkdir died 2>/dev/null && probe sum 8 && exit 5"
    script = f'{dies}; echo "servers $COVEY_SERVERS"; [ -d died -a -e second$RANK ] && exec probe sum 8'
    script = f"[ -e first$RANK ] && touch second$RANK; touch first$RANK; {script}; exec probe loop 8"
    done = run("covey", "run", "-n", 2, "--min", 1, "--servers", 1, "--", "sh", "-c", script, cwd=tmp_path)
    assert re.search(r"rank 1 \(.*\) failed with status 5; all tasks start again", done.stderr)
    assert len(re.findall(r"servers \S+:[1-9]", done.stdout)) == 3


KERAS = """
import os, keras, numpy, covey.keras
class Custom(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)
model = Custom([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
covey.keras.distribute(model)
def die(batch, logs):
    if os.environ["RANK"] == "1" and not os.path.exists("died"):
        os.mkdir("died")
        os._exit(9)
callback = keras.callbacks.LambdaCallback(on_train_batch_end=die)
model.fit(numpy.ones((12, 2)), numpy.ones(12), batch_size=4, verbose=0, callbacks=[callback])
print("fitted", int(model.optimizer.iterations))
"""


@pytest.mark.slow
def test_a_keras_job_with_its_own_step_restarts_whole(tmp_path):
    words = ["covey", "run", "-n", 2, "--min", 1, "--", "python", "-c", KERAS]
    done = run(*words, env={"KERAS_BACKEND": "torch"}, cwd=tmp_path)
    assert "failed with status 9; all tasks start again" in done.stderr
    assert done.stdout.count("fitted 3") == 2


def test_a_host_that_never_answers_ends_the_job_in_its_own_words(tmp_path):
    hosts = LoopbackHosts(tmp_path / "hosts")
    hosts.down_mark("dsek").touch()
    words = ["covey", "run", "--hosts", "localhost,dsek", "--min", 1, "--restarts", 0, "--", "probe", "sum", 8]
    assert run(*words, env=hosts.variables | PATIENT, status=255).stderr.endswith("No route to host\n")


def test_an_outage_uses_up_no_restarts_and_the_host_joins_again(start, make_hosts, tmp_path):
    hosts = make_hosts(2)
    (tmp_path / "slow").touch()
    attempts = tmp_path / "attempts"
    variables = hosts.start_sshd(start)
    variables["COVEY_SSH"] = f"""sh -c 'echo >>{attempts}; exec "$@"' sh {variables["COVEY_SSH"]}"""
    words = ["covey", "run", "--hosts", "localhost,host1", "--min", 2, "--restarts", 1, "--"]
    words += [shutil.which("elastic_toy"), "train", "all"]
    job = start(*hosts.on(0, *words), env=variables | PATIENT | {"COVEY_TIMEOUT": 2, "COVEY_KEY": "k"}, cwd=tmp_path)
    job.wait_for("more workers can join")
    before = len(attempts.read_text())
    hosts.filter(1, "drop")
    wait_until(lambda: len(attempts.read_text()) >= before + 3, lambda: job.output[-2000:])
    hosts.heal(1)
    job.wait_for("1 of them new")
    assert job.output.count("it starts again") == 1
    (tmp_path / "slow").unlink()
    assert job.finish().count("finished after 120 passes") == 2
