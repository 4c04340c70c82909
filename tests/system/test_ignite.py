"""What only Ignite has: its data sets, its logins and TLS, and the loss of its nodes. pyignite is the other side."""

import datetime
import decimal
import json
import os
import re
import uuid
from collections import OrderedDict

import covey.ignite
import numpy as np
import pyignite
import pytest
from clusters import Cluster
from ignite_nodes import Ignite
from jobs import run, wait_until
from pyignite import datatypes
from safetensors.torch import load_file

import torch

JOB = """
[data]
train = "{}"
{}
[model]
layers = ["flatten", {{ type = "linear", units = 8 }}, "tanh", {{ type = "linear", units = 3 }}]
[optimizer]
lr = 0.02
[train]
epochs = 3
batch_size = 32
"""


def connect(address, **options):
    client = pyignite.Client(partition_aware=False, **options)
    host, port = address.split(":")
    client.connect(host, int(port))
    return client


@pytest.fixture
def peer(ignite):
    client = connect(ignite.addresses[0])
    yield client
    client.close()


@pytest.fixture
def name():
    return f"c{os.urandom(4).hex()}"


@pytest.fixture
def table(tmp_path):
    rows = np.random.default_rng(0).normal(5, 3, size=(300, 3))
    lines = [f"{a};{b};{c};{'abc'[np.argmax([a, b, c])]}".replace(".", ",") for a, b, c in rows]
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "table.csv").write_text("\ufeffOur table\r\nx;y;z;Kind\r\n" + "\r\n".join(lines))
    return tmp_path / "source" / "table.csv", rows


def train(folder, name, source, more):
    (folder / f"{name}.toml").write_text(JOB.format(source, more))
    run("covey", "train", f"{name}.toml", cwd=folder)
    return load_file(folder / "runs" / name / "latest" / "model.safetensors")


def test_a_loaded_table_is_what_pyignite_reads_and_trains_as_its_file(ignite, peer, name, table, tmp_path):
    file, rows = table
    load = ["covey", "load", file, "--cache", name, "--cluster", ignite.url]
    assert "300 rows" in run(*load).stdout
    assert "--replace" in run(*load, status=1).stderr
    run(*load, "--replace")
    _, row = peer.get_cache(name).get(7)
    assert list(row.items()) == [*zip("xyz", rows[7], strict=True), ("Kind", "abc"[rows[7].argmax()])]
    from_cache = train(tmp_path, "cache", f"{ignite.url}/{name}", "standardize = true")
    torch.testing.assert_close(from_cache, train(tmp_path, "file", file, "standardize = true"), atol=0, rtol=0)


@pytest.mark.slow
def test_loaded_images(ignite, peer, name, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(600, 4, 5), dtype=np.uint8)
    np.save(tmp_path / "x.npy", images)
    np.save(tmp_path / "y.npy", images[:, 0, 0] % 3)
    run("covey", "load", "x.npy", "--labels", "y.npy", "--cache", f"{ignite.url}/{name}", cwd=tmp_path)
    _, row = peer.get_cache(name).get(599)
    assert (bytes(row["x"]), row["shape"], row["y"]) == (images[599].tobytes(), [4, 5], images[599, 0, 0] % 3)
    x, y = next(iter(torch.utils.data.DataLoader(covey.ignite.Dataset(f"{ignite.url}/{name}"), 600)))
    assert np.array_equal(x, images)
    assert np.array_equal(y, images[:, 0, 0] % 3)
    from_file = train(tmp_path, "file", "x.npy", 'train_labels = "y.npy"\ndivide_by = 255')
    torch.testing.assert_close(train(tmp_path, "cache", f"{ignite.url}/{name}", "divide_by = 255"), from_file)


@pytest.mark.parametrize("compact_footer", [True, False])
def test_what_pyignite_writes_is_read(ignite, name, compact_footer):
    schema = OrderedDict(
        pixels=datatypes.FloatArrayObject,
        nothing=datatypes.String,
        count=datatypes.ShortObject,
        price=datatypes.DecimalObject,
        label=datatypes.String,
    )
    sample = pyignite.GenericObjectMeta(f"Sample{name}", (), {}, schema=schema)
    peer = connect(ignite.addresses[0], compact_footer=compact_footer)
    cache = peer.create_cache(name)
    cache.put(10, sample([0.5] * 100, None, -3, decimal.Decimal("-12.25"), "größe"))
    cache.put(2, (1, {"flag": True, "pair": (1, [7, "x"])}))
    cache.put(3, [1.5, 2.5])
    peer.close()
    data = covey.ignite.Dataset(f"{ignite.url}/{name}")
    assert [data.key(index) for index in range(len(data))] == [2, 3, 10]
    assert data.row(0) == {"flag": 1, "pair.1": 7, "pair.2": "x"}
    assert data.row(1)["value"].tolist() == [1.5, 2.5]
    pixels, *rest = data[-1]
    assert (pixels.tolist(), pixels.dtype, rest) == ([0.5] * 100, np.float32, [-3, -12.25, "größe"])
    with pytest.raises(covey.Error, match="no cache 'absent'"):
        covey.ignite.Dataset(f"{ignite.url}/absent")


def test_arrays_of_dates_decimals_times_uuids_and_enums(ignite, peer, name):
    day, halves = datetime.datetime.fromtimestamp(86400), "0123456789abcdef" * 2
    schema = OrderedDict(
        dates=datatypes.DateArrayObject,
        prices=datatypes.DecimalArrayObject,
        stamps=datatypes.TimestampArrayObject,
        times=datatypes.TimeArrayObject,
        ids=datatypes.UUIDArrayObject,
        kinds=datatypes.EnumArrayObject,
        label=datatypes.IntObject,
    )
    prices = [decimal.Decimal("1.5"), None, decimal.Decimal("-2.25")]
    values = [[day], prices, [(day, 0)], [datetime.timedelta(seconds=3)], [uuid.UUID(halves)], (5, [(5, 2)]), 7]
    peer.create_cache(name).put(1, pyignite.GenericObjectMeta(f"Arrays{name}", (), {}, schema=schema)(*values))
    assert covey.ignite.Dataset(f"{ignite.url}/{name}", fields=["label"])[0] == (7,)
    row = covey.ignite.Dataset(f"{ignite.url}/{name}").row(0)
    assert len(row.pop("ids.1")) == len(halves)
    wanted = {"dates.1": 86400_000, "prices.1": 1.5, "prices.3": -2.25, "stamps.1": 86400_000, "times.1": 3000}
    assert row == wanted | {"kinds.1": 2, "label": 7}


def test_loaded_labels_keep_their_spelling(ignite, peer, name, tmp_path):
    (tmp_path / "codes.csv").write_text("hour,agent\n07,007\n12,+44\n13,12\n")
    done = run("covey", "load", tmp_path / "codes.csv", "--cache", name, "--cluster", ignite.url)
    assert "column 'hour' is stored as numbers, so '07' loses its spelling" in done.stderr
    rows = [dict(peer.get_cache(name).get(key)[1]) for key in range(3)]
    assert rows == [{"hour": 7, "agent": "007"}, {"hour": 12, "agent": "+44"}, {"hour": 13, "agent": "12"}]


def test_write_access_to_ignite_runs_nothing_and_read_access_shows_nothing(ignite, peer, name, start, tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "file").write_text("confidential")
    cluster = Cluster(start, tmp_path, f"{ignite.url}/{name}").add_agents(0, cores=0)
    job = cluster.submit(source, "--", "sh", "-c", f"echo confidential >>{tmp_path}/ran")
    live, blobs = (peer.get_cache(f"{name}_{table}") for table in ("live", "blobs"))
    records, bundle = dict(live.scan()), dict(blobs.scan())
    assert bundle
    assert not any(b"confidential" in value for value in [*map(bytes.fromhex, records.values()), *bundle.values()])

    forged = {"version": 1, "id": "abcd", "request": {"command": ["touch", f"{tmp_path}/forged"]}}
    live.put("job/abcd", json.dumps(forged).encode().hex())
    live.put("job/0123", records[f"job/{job}"])
    cluster.add_agents(1)
    cluster.covey("attach", job)
    assert [found["id"] for found in cluster.listing("ps", "--all")] == [job]

    wait_until(lambda: not live.contains_key(f"job/{job}"))
    peer.get_cache(f"{name}_history").remove_key(f"job/{job}")
    blobs.put_all(bundle)
    live.put(f"job/{job}", records[f"job/{job}"])
    changed = cluster.submit(source, "--restarts", 0, "--cores", 2, "--", "touch", f"{tmp_path}/forged")
    wait_until(lambda: not live.contains_key(f"job/{job}"))
    for key in [key for key, _ in blobs.scan() if key.startswith("bundle/") and key not in bundle]:
        blobs.put(key, next(iter(bundle.values())))
    cluster.add_agents(2, cores=2)
    assert "was changed there" in cluster.covey("attach", changed, status=127).stderr
    assert (tmp_path / "ran").read_text() == "confidential\n"
    assert not (tmp_path / "forged").exists()


@pytest.mark.slow
def test_login_and_tls(start, tmp_path):
    (work := tmp_path / "ignite0").mkdir()
    for name in ("own", "other"):
        subject = ["-subj", "/CN=node", "-addext", "subjectAltName=IP:127.0.0.1", "-nodes", "-newkey", "rsa:2048"]
        run("openssl", "req", "-x509", *subject, "-keyout", work / f"{name}.key", "-out", work / f"{name}.pem")
    files = ["-in", work / "own.pem", "-inkey", work / "own.key", "-out", work / "keys.p12"]
    run("openssl", "pkcs12", "-export", *files, "-passout", "pass:secret")
    options = ["-Dsecure=true", "-Dkeys.password=secret"]
    [address] = Ignite(start, tmp_path, [0], options=options).start_nodes().addresses
    tls = {"use_ssl": True, "ssl_certfile": work / "own.pem", "ssl_keyfile": work / "own.key"}
    peer = connect(address, username="ignite", password="ignite", **tls)
    peer.get_cluster().set_state(1)
    peer.close()

    client = f"cert={work}/own.pem&key={work}/own.key"
    cluster = Cluster(start, tmp_path, f"ignites://ignite@{address}?ca={work}/own.pem&{client}")
    cluster.variables["COVEY_IGNITE_PASSWORD"] = "ignite"
    (tmp_path / "source").mkdir()
    assert "[0] safe" in cluster.add_agents(0).covey("submit", "source", "--attach", "--", "echo", "safe").stdout
    for url, words in {
        f"ignites://ignite:wrong@{address}?ca={work}/own.pem&{client}": "password is incorrect",
        f"ignites://ignite@{address}?ca={work}/other.pem&{client}": "its certificate is refused",
        f"ignites://ignite@localhost:{address.split(':')[1]}?ca={work}/own.pem&{client}": "hostname mismatch",
        f"ignites://ignite@{address}?ca={work}/own.pem": "?cert=",
        f"ignite://ignite@{address}": "ignites://",
    }.items():
        error = run("covey", "ps", "--cluster", url, env=cluster.variables, status=1).stderr
        assert words in error
        assert "wrong" not in error


READER = """
import covey.ignite, covey.torch, os, time
data = covey.ignite.Dataset(os.environ["IGNITE_DATASET_CACHE_NAME"])
batches = [len(x) for x, *_ in covey.torch.Loader(data, 32, shuffle=True)]
assert covey.init().all_reduce(sum(batches)) == 300 and len(batches) == 10
print("keys of", covey.init().size, "from", os.environ["IGNITE_DATASET_HOST"], *map(data.key, range(len(data))))
time.sleep(600)
"""


@pytest.mark.slow
def test_workers_beside_the_nodes_read_their_own_partitions_and_follow_a_rebalance(start, make_hosts, table, tmp_path):
    file, rows = table
    hosts = make_hosts(3)
    ignite = Ignite(start, tmp_path, range(3), hosts).start_nodes(0, 1)
    cluster = Cluster(start, tmp_path, ignite.url, hosts).add_agents(0, 1, 2)
    cluster.covey("load", file, "--cache", "rows")
    assert "no cache 'absent'" in cluster.covey("submit", "source", "--cache", "absent", "--", "true", status=1).stderr

    (file.parent / "job.toml").write_text(JOB.format("ignite:///rows", "standardize = true\nholdout = 0"))
    assert "300 samples, 2 workers" in cluster.covey("submit", "source/job.toml", "--cache", "rows", "--attach").stdout
    cluster.covey("fetch", "job", "results")
    answers = run("covey", "predict", tmp_path / "results/runs/job", file).stdout.splitlines()[1:]
    assert np.mean([answer[0] == "abc"[row.argmax()] for answer, row in zip(answers, rows, strict=True)]) > 0.85

    (file.parent / "read.py").write_text(READER)
    attached = cluster.attach(cluster.submit("source", "--cache", "rows", "--", "python", "read.py"))
    for nodes in (2, 3):
        attached.wait_for(f"keys of {nodes}", times=nodes)
        parts = dict(re.findall(rf"keys of {nodes} from (\S+) (.*)", attached.output)[:nodes])
        assert sorted(parts) == [hosts.address(index) for index in range(nodes)]
        assert sorted(int(key) for keys in parts.values() for key in keys.split()) == list(range(300))
        if nodes == 2:
            ignite.start_nodes(2)

    # Any one machine may go, with the Ignite node that all are talking to and with its agent.
    ignite.nodes[0].kill()
    cluster.agents[0].kill()
    cluster.desk = 1
    wait_until(lambda: attached.output.count("keys of 2") >= 4, lambda: attached.output)
