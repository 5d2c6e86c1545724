"""What users install works away from the checkout, and only the worker needs torch."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.end_to_end.job import MODEL, client_of, do_the_job
from tests.support.service import ROOT, Cluster

SOURCE_FOLDERS = ("models", "parsers", "schemas", "streams")


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree, so that uncommitted work is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in (*SOURCE_FOLDERS, "infra"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "commit",
        "-m.",
        cwd=folder,
    )
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, f"git+file://{repository}")
    return next(folder.glob("*.whl"))


def install(folder, *arguments):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin" / "pip", "install", "--no-compile", *arguments)
    return (str(folder / "bin" / "tokentape"),)


def test_the_wheel_holds_every_source_file(repository, wheel):
    packed = set(zipfile.ZipFile(wheel).namelist())
    sources = run("git", "ls-files", *SOURCE_FOLDERS, "infra/kafka", cwd=repository).split()
    assert [name for name in sources if f"tokentape/{name}" not in packed] == []


@pytest.mark.weights
@pytest.mark.parametrize(
    "log_settings", [pytest.param("kafka", marks=pytest.mark.kafka)], indirect=True
)
def test_installed_roles_do_the_job(wheel, log_settings, tmp_path):
    slim = install(tmp_path / "slim", wheel)
    assert "torch" not in run(tmp_path / "slim" / "bin" / "pip", "list")

    # The worker borrows this environment's libraries, rather than download torch once more.
    full = install(tmp_path / "full", "--no-deps", wheel)
    [packages] = (tmp_path / "full").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    with Cluster(log_settings, tmp_path, command=slim, model=MODEL) as cluster:
        cluster.start("worker", command=full)
        cluster.start("processor")
        edge = cluster.start("edge")
        cluster.wait_until_serving(edge)
        do_the_job(client_of(edge))

        torchless = cluster.start("worker")
        assert torchless.process.wait(60) == 1
        [line] = torchless.printed().splitlines()
        assert "worker" in line
