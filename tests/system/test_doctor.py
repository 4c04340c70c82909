import json
import os
import re
import shutil
import sys
from importlib.metadata import version

import pytest
from hosts import LoopbackHosts
from jobs import free_port, run


@pytest.fixture
def doctor(make_hosts, start, tmp_path):
    hosts = make_hosts(3)
    variables = hosts.start_sshd(start) | {"COVEY_TIMEOUT": 3, "COVEY_HOME": tmp_path / "no key"}

    def examine(names="localhost,host1,host2", status=1, **more):
        command = hosts.on(0, shutil.which("covey"), "doctor", "--hosts", names, "--json")
        lines = map(json.loads, run(*command, env=variables | more, status=status).stdout.splitlines())
        return {(line["check"], line["subject"]): line for line in lines}

    examine.hosts, examine.ssh = hosts, variables["COVEY_SSH"]
    return examine


def faults(findings):
    return {key: line["remedy"] for key, line in findings.items() if line["status"] == "fault"}


def test_every_link_is_measured_each_way(doctor):
    doctor.hosts.cap(2, "50mbit")
    links = {subject: line for (check, subject), line in doctor(status=0).items() if check == "link"}
    slow = {subject for subject, line in links.items() if line["bytes_per_second"] < 60e6 / 8}
    assert len(links) == 6
    assert slow == {"localhost to host2", "host1 to host2"}
    assert all("cable" in links[subject]["remedy"] for subject in slow)


def test_a_firewall_a_wrong_name_and_a_host_that_is_off(doctor):
    doctor.hosts.filter(1, "tcp dport 29500-29520 reject with tcp reset")
    names = doctor.hosts.folder / "hosts-2"
    names.write_text(names.read_text().replace("10.78.0.1 host0", "127.0.0.9 host0"))
    found = doctor("localhost,host1,host2,10.78.0.9", COVEY_PORTS="29500-29520")
    assert faults(found).keys() == {("ssh", "10.78.0.9")}
    assert "host1 dials instead" in found["connection", "host2 to host1"]["detail"]
    assert "`10.78.0.1 host0`" in found["name", "host2 to localhost"]["remedy"]


def test_two_closed_hosts_need_a_third(doctor):
    for index in (1, 2):
        doctor.hosts.filter(index, "tcp dport 29500 reject with tcp reset")
    assert "through localhost" in doctor(status=0, COVEY_PORTS=29500)["connection", "host1 to host2"]["detail"]
    found = faults(doctor("host1,host2", COVEY_PORTS=29500))
    assert found["connection", "host1 to host2"] == "let TCP port 29500 in at host2"


def test_pythons_are_compared(tmp_path):
    hosts = LoopbackHosts(tmp_path / "hosts")
    hosts.set_own("desk", f"PYTHONPATH={os.environ['PYTHONPATH']}")
    output = run("covey", "doctor", "--hosts", "desk", env=hosts.variables).stdout
    assert (
        f"ok       python      desk: Python 3.{sys.version_info[1]}, PyTorch {version('torch').split('+')[0]}, Covey"
        in output
    )
    output = run("covey", "doctor", "--hosts", "laptop", env=hosts.variables).stdout
    assert re.search("warning +python +laptop: it has .*, no Covey, and this shell has .*, Covey", output)


@pytest.mark.slow
def test_a_link_that_drops_large_packets_spoils_no_other(doctor):
    doctor.hosts.filter(1, "ip saddr 10.78.0.3 meta length > 1000 drop")
    [(link, remedy)] = faults(doctor()).items()
    assert link == ("link", "host2 to host1")
    assert "MTU" in remedy


OTHER_VERSION = r"""printf '\036{"version": "0.0.1", "wire": 1}\n'"""


@pytest.mark.parametrize(
    ("there", "check", "remedy"),
    [
        ("no-such-covey", "version", "install a build"),
        ("exit 2", "version", "install this release"),
        (OTHER_VERSION, "version", "the same release"),
        ("echo 'desk: Permission denied (publickey).' >&2; exit 255", "ssh", "ssh-copy-id desk"),
    ],
)
def test_a_host_that_cannot_run_this_release(there, check, remedy, tmp_path):
    (tmp_path / "ssh").write_text(there)
    done = run("covey", "doctor", "--hosts", "desk", env={"COVEY_SSH": f"sh {tmp_path}/ssh"}, status=1)
    finding, advice = done.stdout.splitlines()
    assert finding.split()[:3] == ["fault", check, "desk:"]
    assert remedy in advice


def test_keys_are_compared_and_never_shown(doctor, tmp_path):
    other = f'set -- -T host1 "COVEY_KEY=other-secret {shutil.which("covey")} examinee"'
    (tmp_path / "ssh").write_text(f'case "$*" in *" -G "*) ;; *host1*) {other};; esac\nexec {doctor.ssh} "$@"')
    found = doctor(COVEY_KEY="own-secret", COVEY_SSH=f"sh {tmp_path}/ssh")
    assert [found["key", host]["status"] for host in ("localhost", "host1")] == ["ok", "fault"]
    assert "secret" not in str(found)


def test_a_cluster_that_is_down():
    done = run(
        "covey", "doctor", "--cluster", f"covey://127.0.0.1:{free_port()}", env={"COVEY_KEY": "secret"}, status=1
    )
    assert "start the first `covey agent`" in done.stdout
    assert "ok       host        localhost: Covey" in done.stdout
