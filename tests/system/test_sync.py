"""When `covey run` ends, the job's work is in the folder that it was launched from, and no sync loses any."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from hosts import LoopbackHosts
from jobs import ROOT, is_running, run, wait_until

# `save FOLDER STEPS` writes a real checkpoint from one rank alone.
SAVE = 'save() { env -u RANK -u WORLD_SIZE probe save "$1" "$2" 0; }; '


@pytest.fixture
def hosts(tmp_path):
    return LoopbackHosts(tmp_path / "hosts")


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


def command(names, script):
    return ["covey", "run", "--hosts", names, "--sync", ".", "--", "sh", "-c", SAVE + script]


@pytest.fixture
def synced(hosts, home):
    return lambda names, script, status=0: run(*command(names, script), env=hosts.variables, cwd=home, status=status)


def steps_in(folder):
    """Loading it checks that all its parts are of one step."""
    return int(run("probe", "load", folder).stdout)


def kill_launcher_after(start, hosts, home, script):
    job = start(*command("desk", script + "; echo pid $$; exec sleep 600"), env=hosts.variables, cwd=home)
    job.wait_for("pid ")
    job.kill()
    wait_until(lambda: not is_running(re.search(r"pid (\d+)", job.output)[1]))


def test_the_work_of_a_chief_that_moved_comes_home_with_one_record(make_hosts, start, home):
    hosts = make_hosts(2)
    script = f"[ $RANK$COVEY_JOINS = 00 ] && touch slow; exec {shutil.which('elastic_toy')} train all"
    words = ["covey", "run", "--hosts", "localhost,host1", "--sync", ".", "--min", 1, "--out", "record"]
    variables = hosts.start_sshd(start) | {"COVEY_FAULT": "step-agreed:0:50:kill"}
    job = start(*hosts.on(0, *words, "--", "sh", "-c", script), env=variables, cwd=home)
    journal = home / "record" / "run.jsonl"
    wait_until(lambda: journal.exists() and "start" in journal.read_text(), lambda: job.output)
    (home / "slow").unlink()
    assert "going on with 1 worker" in job.finish()
    assert json.loads((home / "checkpoint" / "manifest.json").read_text())["step"] == 120
    assert "finished after 120 passes" in run("elastic_toy", "train", "all", cwd=home).stdout
    report = json.loads(run("covey", "report", home / "record", "--json").stdout)
    assert report["steps"] == 120
    assert report["events"][0]["text"].startswith("Started with")
    assert any(event["text"].startswith("Went on with") for event in report["events"])


@pytest.mark.parametrize("status", [0, 7])
def test_a_remote_chief_s_files_come_home_however_the_job_ends(synced, home, tmp_path, status):
    (home / "train.py").write_text("old")
    chief = f"until [ -e {tmp_path}/done ]; do sleep 0.05; done; save out 3; echo edit >{home}/train.py; exit {status}"
    script = f'echo $RANK | tee log >"by $RANK"; if [ $RANK = 0 ]; then {chief}; fi; touch {tmp_path}/done'
    synced("desk,laptop", script, status)
    assert steps_in(home / "out") == 3
    assert [(home / name).read_text() for name in ("log", "train.py", "by 1")] == ["0\n", "edit\n", "1\n"]


def test_what_an_interrupted_job_saves_comes_home(start, hosts, home):
    script = "trap 'save out 4; exit 143' TERM; echo up; sleep 600 & wait"
    job = start(*command("desk", script), env=hosts.variables, cwd=home)
    job.wait_for("up")
    job.terminate()
    job.finish(143)
    assert steps_in(home / "out") == 4


def test_the_next_sync_fetches_what_a_killed_launcher_left(start, hosts, home, synced):
    run("probe", "save", home / "out", 1, 0)
    (home / "notes").write_text("first")
    kill_launcher_after(start, hosts, home, "save out 5; echo remote >notes")
    assert steps_in(home / "out") == 1
    (home / "notes").write_text("the user's newer one")
    output = synced("laptop,desk", "env -u RANK -u WORLD_SIZE probe load out; cat notes").stdout
    assert output.count("] 5\n") == output.count("the user's newer one") == 2
    assert steps_in(home / "out") == 5


def test_of_two_runs_that_went_apart_neither_is_lost(start, hosts, home, synced):
    kill_launcher_after(start, hosts, home, "save out 9")
    run("probe", "save", home / "out", 2, 0)
    errors = synced("desk", "true").stderr
    assert steps_in(home / "out") == steps_in(hosts.copy_on("desk") / "out") == 2
    assert steps_in(re.search(r"its own out/manifest.json is now in (.*)", errors)[1]) == 9


def test_the_furthest_checkpoint_wins_whole(synced, home, hosts):
    """The other host has written later, and was killed in the middle of that."""
    later = f"until [ -e {hosts.folder}/saved ]; do sleep 0.05; done; save out 2; echo torn >out/model.safetensors.next"
    synced("desk,laptop", f"if [ $RANK = 0 ]; then save out 6; touch {hosts.folder}/saved; else {later}; fi")
    assert steps_in(home / "out") == 6
    assert not list(home.glob("out/*.next"))


def test_two_jobs_from_one_folder_both_bring_their_work_home(start, hosts, home, tmp_path):
    jobs = {}
    for name in "ab":
        script = f"save {name} 1; echo up; until [ -e {tmp_path / name} ]; do sleep 0.05; done; save {name} 2"
        jobs[name] = start(*command("desk", script), env=hosts.variables, cwd=home)
        jobs[name].wait_for("up")
    for name, job in jobs.items():
        (tmp_path / name).touch()
        job.finish()
        assert steps_in(home / name) == 2


def test_a_half_moved_save_comes_home_whole(synced, home):
    fixture = ROOT / "tests" / "fixtures" / "half-moved-v2"
    synced("desk", f"cp -r {fixture} out")
    [draft] = fixture.glob(".save2-*")
    assert json.loads((home / "out" / "manifest.json").read_text()) == json.loads((draft / "manifest.json").read_text())
    assert (home / "out" / "optimizer.safetensors").read_bytes() == (draft / "optimizer.safetensors").read_bytes()


def test_a_fresh_run_replaces_an_older_one_that_went_further(synced, home):
    run("probe", "save", home / "out", 8, 0)
    synced("desk", "save out 2")
    assert steps_in(home / "out") == 2


def test_a_damaged_checkpoint_does_not_replace_a_good_one(synced, home):
    run("probe", "save", home / "out", 1, 0)
    errors = synced("desk", "save out 3; echo spoiled >>out/model.safetensors", status=1).stderr
    assert re.search("step 3 in out stays in desk:.cache/covey/sync/home-.* damaged", errors)
    assert steps_in(home / "out") == 1


def test_a_chief_s_host_that_cannot_be_reached_at_the_end_is_named(synced, hosts, home):
    errors = synced("desk", f"save out 3; touch {hosts.down_mark('desk')}", status=1).stderr
    assert "the chief's work is in desk:.cache/covey/sync/home-" in errors
    hosts.down_mark("desk").unlink()
    script = f"[ $RANK = 0 ] || touch {hosts.down_mark('desk')}"
    assert "cannot fetch from desk" in synced("localhost,desk", script).stderr  # It has not had the chief.
    assert steps_in(home / "out") == 3


def test_a_job_that_outlives_its_first_chief_s_host_succeeds(hosts, home):
    script = f"[ $RANK = 0 ] && touch {hosts.down_mark('desk')}; exec elastic_toy train all"
    words = ["covey", "run", "--hosts", "desk,localhost", "--sync", ".", "--min", 1, "--", "sh", "-c", script]
    done = run(*words, env=hosts.variables | {"COVEY_FAULT": "step-agreed:0:50:kill"}, cwd=home)
    assert "cannot fetch from desk" in done.stderr
    assert json.loads((home / "checkpoint" / "manifest.json").read_text())["step"] == 120


def test_a_checkpoint_with_its_weights_alone_travels(synced, home):
    run("probe", "save", home / "out", 1, 0)
    (home / "out" / "optimizer.safetensors").unlink()
    assert "model.safetensors" in synced("desk", "ls out").stdout


def test_weights_that_are_written_over_a_synced_checkpoint_are_named(synced, home):
    run("probe", "save", home / "out", 1, 0)
    assert "step 1 in out stays in desk" in synced("desk", "echo export >out/model.safetensors", status=1).stderr


def test_a_chief_s_result_that_is_older_than_a_file_here_is_kept(synced, home):
    errors = synced("desk", f"echo trained >model.pt; sleep 0.2; echo debugged >{home}/model.pt").stderr
    assert "keeps files that conflict with the local ones: model.pt" in errors
    shelter = re.search(r"its own model.pt is now in (.*)", synced("desk", "true").stderr)[1]
    assert Path(shelter, "model.pt").read_text() == "trained\n"


def test_a_checkpoint_that_could_not_be_sent_is_not_replaced_by_an_earlier_one(start, hosts, home, synced, tmp_path):
    # The first job holds the folder's lock, as one that has saved there does.
    hold = "import fcntl, time; fcntl.lockf(file := open('out/.lock', 'a'), fcntl.LOCK_EX); print('up', flush=True)"
    hold += f"\nimport os\nwhile not os.path.exists('{tmp_path}/go'): time.sleep(0.05)"
    job = start(*command("desk", f'save out 2; python -c "{hold}"; save out 3'), env=hosts.variables, cwd=home)
    job.wait_for("] up")
    run("probe", "save", home / "out", 10, 0)
    assert "was not copied" in synced("desk", "true").stderr
    (tmp_path / "go").touch()
    assert "keeps files that conflict" in job.finish()
    assert steps_in(home / "out") == 10


def test_what_the_user_deletes_does_not_live_on_in_the_copy(synced, home):
    (home / "empty").mkdir()
    (home / "gone.py").touch()
    synced("desk", "save runs/out 3")
    shutil.rmtree(home / "runs")
    (home / "gone.py").unlink()
    assert synced("desk", "ls").stdout.splitlines()[-1:] == ["[0] empty"]
    assert [path.name for path in home.iterdir()] == ["empty"]


def test_links_travel_as_links_or_are_named(synced, home, tmp_path):
    (tmp_path / "data").touch()
    (home / "data").symlink_to("../data")
    errors = synced("desk", "save step3 3; ln -s step3 latest; ln -s /usr elsewhere").stderr
    assert "data (a link to ../data) leads nowhere on desk" in errors
    assert "elsewhere (a link to /usr)" in errors
    assert (home / "latest").is_symlink()
    assert steps_in(home / "latest") == 3
    assert not (home / "elsewhere").exists()


def test_a_copy_with_no_ledger_gives_its_checkpoint_and_no_deleted_file(synced, hosts, home):
    synced("desk", "true")
    copy = hosts.copy_on("desk")
    copy.with_suffix(".ledger").unlink()
    run("probe", "save", copy / "out", 4, 0)
    (copy / "deleted.py").touch()
    synced("desk", "true")
    assert steps_in(home / "out") == 4
    assert (copy / "deleted.py").exists()
    assert not (home / "deleted.py").exists()


def test_a_ledger_of_version_1_opens(synced, hosts, home):
    synced("desk", "true")
    copy = hosts.copy_on("desk")
    shutil.copy(ROOT / "tests" / "fixtures" / "sync-v1.ledger", copy.with_suffix(".ledger"))
    for name in ("agreed", "kept", "written"):
        (copy / name).symlink_to("target")
    synced("desk", "true")
    assert sorted(path.name for path in copy.iterdir()) == ["kept", "written"]
    assert [path.name for path in home.iterdir()] == ["written"]


def own_disk(folder):
    """Makes `folder` another one for all that comes through ssh, as it is on a host with no shared disk."""
    (remote := folder.with_name("remote")).mkdir()
    script = f'mount --bind {remote} {folder} && exec "$@"'
    return remote, f"unshare --mount sh -c '{script}' sh"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount")
@pytest.mark.parametrize("shared", [False, True])
def test_without_sync_the_checkpoint_and_the_record_come_home(hosts, home, shared):
    remote, prefix = own_disk(home)
    variables = {"COVEY_SSH": f"{'' if shared else prefix} {hosts.variables['COVEY_SSH']}"}
    words = ["covey", "run", "--hosts", "desk", "--out", "record", "--", "sh", "-c", "touch own; elastic_toy train all"]
    assert ("fetched" in run(*words, env=variables, cwd=home).stderr) != shared
    assert (remote / "checkpoint").exists() != shared
    assert json.loads((home / "checkpoint" / "manifest.json").read_text())["step"] == 120
    assert (home / "record" / "run.jsonl").exists()
    assert (home / "own").exists() == shared


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount")
@pytest.mark.parametrize("shared", [False, True])
def test_a_checkpoint_outside_the_folder_fails_the_job_unless_the_disk_is_shared(hosts, home, tmp_path, shared):
    (data := tmp_path / "data").mkdir()
    variables = {"COVEY_SSH": f"{'' if shared else own_disk(data)[1]} {hosts.variables['COVEY_SSH']}"}
    done = run(*command("desk", f"cd {data} && elastic_toy train all"), env=variables, cwd=home, status=int(not shared))
    assert (f"saved in desk:{data}/checkpoint" in done.stderr) != shared


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount")
@pytest.mark.parametrize("out", ["home/runs/job", "outside/run"])
def test_covey_train_resumes_at_home_from_a_remote_chief_s_run(hosts, home, tmp_path, out):
    (home / "rows.csv").write_text("".join(f"{row % 7},{row % 7 > 3:d}\n" for row in range(100)))
    (home / "job.toml").write_text('data.train = "rows.csv"\nmodel.layers = [{ type = "linear", units = 2 }]\n')
    (tmp_path / "outside").mkdir()
    variables = {"COVEY_SSH": f"{own_disk(tmp_path / 'outside')[1]} {hosts.variables['COVEY_SSH']}"}
    train = ["covey", "train", "job.toml", "--out", tmp_path / out, "--set"]
    run(*train, "train.epochs=1", "--hosts", "desk,laptop", "--sync", ".", env=variables, cwd=home)
    assert "resuming after step" in run(*train, "train.epochs=2", cwd=home).stdout
    assert len((tmp_path / out / "metrics.jsonl").read_text().splitlines()) == 2
