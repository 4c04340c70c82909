"""The same programs under other launchers, over MPI, and with TLS."""

import json
import os
import re
import socket
import threading

import pytest
import yaml
from jobs import ROOT, free_port, run, wait_until
from rank_tests import GoogleTests, PytestFiles, per_test

MPI = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}


def assert_trains_on_two(launcher, folder, env=None):
    in_cpp = run(*launcher, "elastic_loop", 1, folder / "out", env=env).stdout
    assert in_cpp.count("step 9 of 2") == 2
    assert (
        run(*launcher, "python", "-c", "import covey; print(covey.init().all_reduce(21))", env=env).stdout.count("42")
        == 2
    )


def test_mpirun_with_no_address(tmp_path):
    assert_trains_on_two(["mpirun", "--oversubscribe", "-n", 2], tmp_path, MPI)


def test_torchrun(tmp_path):
    assert_trains_on_two(["torchrun", "--standalone", "--no-python", "--nproc-per-node", 2], tmp_path)


@pytest.mark.slow
def test_srun(start, make_hosts, tmp_path):
    hosts = make_hosts(2)
    nodes = [f"NodeName=host{index} NodeAddr={hosts.address(index)} CPUs=1" for index in range(2)]
    settings = f"""ClusterName=test SlurmctldHost=host0({hosts.address(0)}) SlurmUser=root AuthType=auth/none
        CredType=cred/none ProctrackType=proctrack/linuxproc MpiDefault=none ReturnToService=2 MailProg=/bin/true
        StateSaveLocation={tmp_path} SlurmdSpoolDir={tmp_path}/%n SlurmdPidFile={tmp_path}/%n.pid
        SlurmctldPidFile={tmp_path}/controller.pid SlurmdParameters=config_overrides""".split()
    (tmp_path / "slurm.conf").write_text("\n".join([*settings, *nodes, "PartitionName=all Nodes=ALL Default=YES\n"]))
    # A test host has no /sys/fs/cgroup, without which slurmd cannot choose a plugin. This one then goes unused.
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    variables = {"SLURM_CONF": tmp_path / "slurm.conf", "COVEY_KEY": "secret"}
    start(*hosts.on(0, "slurmctld", "-D"), env=variables)
    for index in range(2):
        (tmp_path / f"host{index}").mkdir()
        start(*hosts.on(index, "slurmd", "-D"), env=variables)
    wait_until(lambda: run(*hosts.on(0, "sinfo", "-ho", "%D %t"), env=variables, status=None).stdout == "2 idle\n")
    assert_trains_on_two(hosts.on(0, "srun", "-N", 2, "-n", 2), tmp_path, variables)
    with_pmi = hosts.on(0, "srun", "--mpi=pmi2", "-N", 2, "-n", 2, "probe", "sum", 64)
    assert run(*with_pmi, env=variables).stdout.count("of 2") == 2
    assert "set COVEY_KEY" in run(*with_pmi, env=variables | {"COVEY_KEY": ""}, status=1).stderr


def under_covey_run(start, *options, env=None):
    return lambda command, variables: [start("covey", "run", *options, "--", *command, env=variables | (env or {}))]


@pytest.mark.parametrize(("rank_test", "workers"), per_test(PytestFiles("collectives"), slow=[(2,), (3,), (4,)]))
def test_the_collectives_over_mpi(workers, check_on_ranks, start):
    check_on_ranks(workers, under_covey_run(start, "-n", workers, "--transport", "mpi", env=MPI))


@pytest.mark.parametrize(("rank_test", "workers"), per_test(GoogleTests("torch_tests"), fast=[(2,)]))
def test_training_over_mpi_s_own_tcp(workers, check_on_ranks, start):
    variables = MPI | {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "tcp,self", "OMPI_MCA_btl_tcp_if_include": "lo"}
    launch = under_covey_run(start, "-n", workers, "--transport", "mpi", env=variables)
    # The results are read from the output, and mpirun does not say which rank wrote a line.
    with_rank = ["bash", "-o", "pipefail", "-c", '"$@" 2>&1 | sed -u "s/^/[$OMPI_COMM_WORLD_RANK] /"', "-"]
    check_on_ranks(workers, lambda command, variables: launch([*with_rank, *command], variables))


@pytest.mark.parametrize(("rank_test", "workers"), per_test(GoogleTests("torch_tests"), slow=[(3,)]))
def test_training_with_tls(workers, check_on_ranks, start):
    check_on_ranks(workers, under_covey_run(start, "-n", workers, "--tls", "--transport", "tcp"))


@pytest.mark.parametrize("tls", [0, 1])
def test_tls_hides_what_crosses_a_link(start, tls):
    """Rank 1 reaches rank 0 through a relay that keeps what it sees."""
    port, seen = free_port(), bytearray()

    def relay(source, target):
        while chunk := source.recv(65536):
            seen.extend(chunk)
            target.sendall(chunk)

    variables = {
        "WORLD_SIZE": 2,
        "MASTER_ADDR": "127.0.0.1",
        "COVEY_KEY": "k",
        "COVEY_TLS": tls,
        "COVEY_HOST": "visible",
    }
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ranks = [
            start("probe", "sum", 64, env=variables | {"RANK": rank, "MASTER_PORT": own})
            for rank, own in enumerate([port, listener.getsockname()[1]])
        ]

        def reach_rank_zero():
            with socket.socket() as trial:
                return trial.connect_ex(("127.0.0.1", port)) == 0

        wait_until(reach_rank_zero)
        with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
            back = threading.Thread(target=relay, args=(far, near))
            back.start()
            relay(near, far)
            back.join()
    for rank in ranks:
        rank.finish()
    assert (b"visible" in seen) != bool(tls)


def test_ranks_that_disagree_about_tls_are_told(start):
    variables = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "COVEY_KEY": "k"}
    start("probe", "sum", 64, env=variables | {"RANK": 0, "COVEY_TLS": "on"})
    assert "COVEY_TLS" in run("probe", "sum", 64, env=variables | {"RANK": 1}, status=1).stderr


def container_of(template):
    [container] = template["spec"]["containers"]
    return container


def test_the_kubernetes_examples_give_each_pod_its_place(start):
    """Pods are played by processes, with the variables that Kubernetes and Kubeflow would set."""
    folder, port = ROOT / "examples" / "kubernetes", free_port()
    service, job = yaml.safe_load_all((folder / "indexed-job.yaml").read_text())
    assert job["spec"]["template"]["spec"]["subdomain"] == service["metadata"]["name"]
    given = {entry["name"]: entry.get("value") for entry in container_of(job["spec"]["template"])["env"]}
    assert given["MASTER_ADDR"] == f"{job['metadata']['name']}-0.{service['metadata']['name']}"
    given |= {"MASTER_ADDR": "localhost", "MASTER_PORT": port, "COVEY_KEY": os.urandom(8).hex()}
    count = job["spec"]["completions"]
    pods = [start("probe", "sum", 64, env=given | {"RANK": rank}) for rank in range(count)]
    assert [re.search(r"rank \d+ of \d+", pod.finish())[0] for pod in pods] == [
        f"rank {r} of {count}" for r in range(count)
    ]

    replicas = yaml.safe_load((folder / "tfjob.yaml").read_text())["spec"]["tfReplicaSpecs"]
    tasks = {
        role.lower(): [f"localhost:{free_port()}" for _ in range(spec["replicas"])] for role, spec in replicas.items()
    }
    assert all(container_of(spec["template"])["name"] == "tensorflow" for spec in replicas.values())
    configs = [
        {"cluster": tasks, "task": {"type": role, "index": index}}
        for role in tasks
        for index in range(len(tasks[role]))
    ]
    pods = [start("probe", "sum", 64, env={"TF_CONFIG": json.dumps(config)}) for config in configs]
    assert all(f"of {len(configs)}" in pod.finish() for pod in pods)


def test_a_job_that_does_not_use_mpi_does_not_load_it():
    program = "import covey; covey.init().barrier(); print('libmpi' in open('/proc/self/maps').read())"
    assert run("covey", "run", "-n", 2, "--", "python", "-c", program).stdout.count("False") == 2
