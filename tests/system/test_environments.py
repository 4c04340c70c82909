"""A remote worker runs in an environment like the one that the job was launched from. The real uv builds it."""

import os
import shutil
import sys
import zipfile

import pytest
from clusters import Cluster
from hosts import LoopbackHosts
from jobs import run

SCRIPT = "import greeting, importlib.util as u; print('version', greeting.VERSION, bool(u.find_spec('covey')))"
BUILDING = "building the job's Python environment"


def files_of(version):
    record = f"greeting-{version}.dist-info"
    return {
        "greeting.py": f"VERSION = {version}",
        f"{record}/METADATA": f"Metadata-Version: 2.1\nName: greeting\nVersion: {version}\n",
        f"{record}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{record}/RECORD": "",
    }


@pytest.fixture
def offline(tmp_path):
    """The variables with which uv finds versions 1 and 2 of a package, and nothing else."""
    (tmp_path / "wheels").mkdir()
    for version in (1, 2):
        with zipfile.ZipFile(tmp_path / "wheels" / f"greeting-{version}-py3-none-any.whl", "w") as wheel:
            for name, text in files_of(version).items():
                wheel.writestr(name, text)
    (tmp_path / "uv.toml").write_text(f'no-index = true\noffline = true\nfind-links = ["{tmp_path / "wheels"}"]')
    return {"UV_CONFIG_FILE": tmp_path / "uv.toml"}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "train.py").write_text(SCRIPT)
    return tmp_path / "source"


@pytest.fixture
def launch(source, offline, tmp_path):
    """It launches from a virtual environment in the folder, with version 1 in a place that hosts do not search."""
    run(sys.executable, "-m", "venv", "--without-pip", source / "env")
    zipfile.ZipFile(tmp_path / "wheels" / "greeting-1-py3-none-any.whl").extractall(tmp_path / "site")
    hosts = LoopbackHosts(tmp_path / "hosts")
    variables = hosts.variables | offline | {"PYTHONPATH": f"{tmp_path / 'site'}:{os.environ['PYTHONPATH']}"}

    def run_job(*options, status=0, covey="covey", **more):
        words = [covey, "run", "--hosts", "localhost,desk", "--sync", ".", "--env", "UV_CONFIG_FILE", *options]
        done = run(*words, "--", "env/bin/python", "train.py", env=variables | more, cwd=source, status=status)
        return done.stdout + done.stderr

    run_job.hosts = hosts
    return run_job


PROJECT = '[project]\nname = "mine"\nversion = "1"\ndependencies = ["greeting>=2"]\n'


@pytest.mark.parametrize(
    ("name", "content", "version"),
    [
        ("pyproject.toml", b"[tool.ruff]\n", 1),
        ("requirements.txt", b"\xef\xbb\xbf# Mine\r\n\r\nGreeting\r\ncovey\r\n", 1),
        ("requirements.txt", "greeting==2\r\n".encode("utf-16"), 2),
        ("pyproject.toml", PROJECT.encode(), 2),
        ("uv.lock", None, 2),
    ],
    ids=["no list", "the launcher's version", "another version", "project", "lock"],
)
def test_each_host_builds_the_environment_once(launch, source, offline, name, content, version):
    (source / ("pyproject.toml" if content is None else name)).write_bytes(content or PROJECT.encode())
    if content is None:
        run("uv", "lock", env=offline | {"UV_NO_CACHE": 1}, cwd=source)
    first, second = launch(), launch()
    assert (first.count(BUILDING), second.count(BUILDING)) == (1, 0)
    assert all(f"[1] version {version} True" in output for output in (first, second))
    assert not (launch.hosts.copy_on("desk") / "env").exists()


def test_a_failure_to_install_is_reported_once_and_a_mended_list_works(launch, source):
    (source / "requirements.txt").write_text("greeting\nabsent-package")
    output = launch("--min", 1, status=1)
    assert "absent-package" in output
    assert output.count("uv cannot build") == 1
    assert output.endswith("cannot prepare desk for the job\n")
    (source / "requirements.txt").write_text("greeting")
    assert "[1] version 1" in launch()


def test_a_failure_to_import_is_not_retried(launch, source):
    (source / "requirements.txt").touch()
    output = launch("--min", 1, status=1)
    assert output.count("Traceback") == 1
    assert output.endswith("[1] ModuleNotFoundError: No module named 'greeting'\n")


def test_a_host_s_own_python_can_be_chosen(launch, source):
    assert "cannot start env/bin/python" in launch("--host-python", status=127)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can hide a folder from a host")
def test_an_installed_covey_comes_along_with_uv(launch, tmp_path):
    site = tmp_path / "installed" / "lib" / "python3" / "site-packages"
    for folder in (site / "covey" / "bin", site / "covey-0.1.0.dist-info", tmp_path / "installed" / "bin"):
        folder.mkdir(parents=True)
    (site / "covey" / "__init__.py").touch()
    (site / "covey-0.1.0.dist-info" / "RECORD").touch()
    shutil.copy(shutil.which("covey"), site / "covey" / "bin")
    shutil.copy(shutil.which("uv"), tmp_path / "installed" / "bin")
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare" / "python3").symlink_to(sys.executable)
    hide = f"""unshare --mount sh -c 'mount -t tmpfs none "$0" && exec "$@"' {tmp_path / "installed"}"""
    ssh = f"{hide} env PATH={tmp_path / 'bare'}:/usr/bin:/bin {launch.hosts.variables['COVEY_SSH']}"
    first, second = (launch(covey=site / "covey" / "bin" / "covey", COVEY_SSH=ssh) for _ in range(2))
    assert (first.count("copying Covey to desk"), second.count("copying")) == (1, 0)
    assert "[1] version 1 True" in second


def test_a_submitted_job_gets_its_requirements_and_a_bad_list_is_not_retried(start, source, offline, tmp_path):
    cluster = Cluster(start, tmp_path, XDG_CACHE_HOME=tmp_path / "cache", **offline).add_agents(0, cores=2)
    (source / "requirements.txt").write_text("greeting")
    outputs = [cluster.covey("submit", source, "-n", 2, "--attach", "--", "python", "train.py") for _ in range(2)]
    assert [done.stdout.count("version 2 True") for done in outputs] == [2, 2]
    assert [done.stderr.count(BUILDING) for done in outputs] == [1, 0]
    (source / "requirements.txt").write_text("absent-package")
    errors = cluster.covey("submit", source, "--attach", "--", "python", "train.py", status=1).stderr
    assert "absent-package" in errors
    assert errors.count(BUILDING) == 1
