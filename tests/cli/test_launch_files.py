"""The files for SLURM, Docker and Kubernetes, as far as they can be checked without those."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import yaml

from ftkit.cli import launch
from ftkit.config.compose import compose
from ftkit.errors import UserError
from ftkit.runtime.failure import USER_ERROR
from tests.support.launching import ROOT

FILES = ["Dockerfile", ".dockerignore", "constraints.txt", *(f"launch/{each}" for each in os.listdir(ROOT / "launch"))]


def assert_copied(folder):
    assert [name for name in FILES if (folder / name).read_bytes() != (ROOT / name).read_bytes()] == []


def test_the_scripts_pass_shellcheck():
    if not shutil.which("shellcheck"):
        pytest.skip("needs shellcheck")
    subprocess.run(["shellcheck", *(ROOT / "launch").glob("*.s[hb]*")], check=True)


def test_copying_replaces_no_edited_file(tmp_path):
    for _ in range(2):
        launch.main(["--copy-files", str(tmp_path)])
    assert_copied(tmp_path)
    assert os.access(tmp_path / "launch/multi_node.sh", os.X_OK)
    (tmp_path / "Dockerfile").write_text("mine")
    with pytest.raises(UserError, match="Dockerfile exists"):
        launch.main(["--copy-files", str(tmp_path)])
    assert (tmp_path / "Dockerfile").read_text() == "mine"


def test_the_kubernetes_job_agrees_with_the_launcher(monkeypatch):
    service, _, job = yaml.safe_load_all((ROOT / "launch/kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "").replace("$(NODE_INDEX)", "0"))
    command, *arguments = container["args"]
    options, keys = launch._parser().parse_known_args(arguments)
    assert command == "launch" and compose(keys).config.output_dir.startswith("/work/")
    assert options.nnodes == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert options.node_address == options.head_node == f"{job['metadata']['name']}-0.{pod['subdomain']}"
    assert pod["subdomain"] == service["metadata"]["name"]
    assert options.stop_seconds < pod["terminationGracePeriodSeconds"]
    rules = [rule for rule in job["spec"]["podFailurePolicy"]["rules"] if "onExitCodes" in rule]
    assert {rule["action"]: rule["onExitCodes"]["values"] for rule in rules} == {
        "FailJob": [USER_ERROR],
        "Ignore": [143],
    }


@pytest.mark.full
def test_the_docker_context_builds_a_wheel_that_carries_the_launch_files(tmp_path):
    (context := tmp_path / "context").mkdir()
    for name in re.findall(r"^!([\w.]+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, context / name)
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, f"{context}/."], check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    code = "import ftkit.cli.launch as it, sys; assert '/site/' in it.__file__; it.main(['--copy-files', 'copy'])"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    assert_copied(tmp_path / "copy")
