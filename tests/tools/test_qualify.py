"""The runner of `make qualify`, on checks that are a line of Python, and what it makes of the benchmarks' files."""

import json
import os
import subprocess
import sys
import time
import zipfile

import psutil
import pytest

from qualify import ROOT, checks
from qualify.context import Failed
from qualify.results import Results
from qualify.runner import OUT_OF_TIME, Check, Runner
from qualify.speed import judge
from qualify.traces import summarise_trace
from qualify.wheels import missing_here

HANG = "import time; time.sleep(60)"


def check(name, code="pass", **options):
    return Check(name, [sys.executable, "-S", "-c", code], **options)


def read(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def run(folder, parts, gpus=0, jobs=1, seconds=60):
    """The lines of results.jsonl by name, in the order in which the checks ended."""
    Runner(Results(folder), folder, os.environ, jobs, seconds).run_parts(parts, gpus)
    return {line["name"]: line for line in read(folder)}


def has_ended(pid):
    try:
        psutil.Process(pid).wait(10)
    except psutil.NoSuchProcess:
        pass
    except psutil.TimeoutExpired:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_a_crash_costs_one_result_and_says_what_happened(tmp_path):
    members = [
        check("raises", "raise ValueError('no such kernel')"),
        check("dies", "import os; print('launching', flush=True); os.kill(os.getpid(), 9)"),
        check("explains", "import os; open(os.environ['QUALIFY_FOLDER'] + '/detail.txt', 'w').write('42 tokens/s')"),
    ]
    results = run(tmp_path, {"part": members})
    assert [line["status"] for line in results.values()] == ["fail", "fail", "pass"]
    assert results["raises"]["detail"].startswith("exit status 1; it last printed: ValueError: no such kernel\n")
    assert results["dies"]["detail"].startswith("killed by SIGKILL; it last printed: launching\n")
    assert results["explains"]["detail"] == "42 tokens/s" and results["explains"]["seconds"] >= 0
    assert "## raises: fail" in (tmp_path / "summary.md").read_text()
    assert "launching" in (tmp_path / "log.txt").read_text()


def test_a_hang_is_ended_with_its_children_and_the_part_keeps_its_limit(tmp_path):
    parent = f"import subprocess; print(subprocess.Popen(['sleep', '60']).pid, flush=True); {HANG}"
    results = run(tmp_path, {"part": [check("hangs", parent), check("late", HANG), check("never")]}, seconds=4.5)
    assert results["hangs"]["status"] == "fail" and results["hangs"]["detail"].startswith("timed out after 3 s")
    assert has_ended(int(results["hangs"]["detail"].splitlines()[0].rpartition(" ")[2]))
    assert [(results[name]["status"], results[name]["detail"]) for name in ("late", "never")] == [
        ("skip", OUT_OF_TIME)
    ] * 2


def test_a_line_is_written_as_its_check_ends(tmp_path):
    looks = check("second", f"assert 'first' in open('{tmp_path}/results.jsonl').read()")
    assert run(tmp_path, {"part": [check("first"), looks]})["second"]["status"] == "pass"


def test_stopping_qualify_ends_and_names_what_was_running(tmp_path):
    started = tmp_path / "pid"
    hangs = f"import os; open('{started}', 'w').write(str(os.getpid())); {HANG}"
    script = f"""
import os, pathlib, sys
from qualify.results import Results
from qualify.runner import Check, Runner, exit_on_signals
exit_on_signals()
folder = pathlib.Path({str(tmp_path)!r})
members = [Check(name, [sys.executable, "-c", code]) for name, code in (("first", "pass"), ("hangs", {hangs!r}))]
Runner(Results(folder), folder, os.environ, 1, 60).run_part(members)
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT) as process:
        while process.poll() is None and not (started.exists() and started.read_text()):
            time.sleep(0.05)
        process.terminate()
    assert [(line["name"], line["status"]) for line in read(tmp_path)] == [("first", "pass"), ("hangs", "skip")]
    assert has_ended(int(started.read_text()))


def test_a_missing_package_or_device_is_a_skip(tmp_path):
    members = [
        Check("package", checks.call("commands.doctor", needs=["a_package_that_nobody_has"])),
        check("gpu", on_cpu=False),
        check("ranks", gpus=2),
    ]
    on_cpu = run(tmp_path / "cpu", {"part": members})
    assert {name: line["status"] for name, line in on_cpu.items()} == {
        "gpu": "skip",
        "package": "skip",
        "ranks": "pass",
    }
    assert "a_package_that_nobody_has" in on_cpu["package"]["detail"]
    on_one_gpu = run(tmp_path / "gpu", {"part": members[1:]}, gpus=1)
    assert on_one_gpu["gpu"]["status"] == "pass" and on_one_gpu["ranks"]["detail"] == "needs 2 GPUs"


def test_what_has_never_run_goes_first_and_replaces_no_other_result(tmp_path):
    old = [check("passed"), check("failed", "exit(1)")]
    run(tmp_path, {"first": old})
    parts = {"done": old[:1], "open": [old[1], check("known", passed_on_a_gpu=True), check("new")]}
    assert list(run(tmp_path, parts)) == ["new", "known", "failed", "passed"]
    assert list(run(tmp_path, {"open": [check("new")]})) == ["known", "failed", "passed", "new"]
    assert len(read(tmp_path)) == 4


def test_checks_run_side_by_side_and_timed_ones_alone(tmp_path):
    (busy := tmp_path / "busy").mkdir()

    def member(name, body, **options):
        code = f"import os, time\nos.chdir('{busy}'); open('{name}', 'w')\n{body}\ntime.sleep(0.3); os.remove('{name}')"
        return check(name, code, **options)

    def meets(name, other):
        return member(name, f"open('../{name}', 'w')\nwhile not os.path.exists('../{other}'): time.sleep(0.01)")

    alone = member("timed", "time.sleep(0.5); assert os.listdir() == ['timed']", timed=True)
    after = member("after", "assert os.listdir() == ['after']")
    results = run(tmp_path, {"part": [meets("one", "two"), meets("two", "one"), alone, after]}, jobs=4, seconds=30)
    assert [line["status"] for line in results.values()] == ["pass"] * 4


def test_every_recipe_has_a_check_and_every_check_one_name():
    members = [member for part in checks.parts(["tests/gpu/test_a.py::test_b"]).values() for member in part]
    assert len({member.name for member in members}) == len(members)
    words = {word for member in members for word in member.command}
    assert not [file.stem for file in (ROOT / "recipes").glob("*.py") if f"recipe={file.stem}" not in words]


@pytest.mark.full
@pytest.mark.parametrize("only", ["recipe-lora", "commands", "ranks", "speed-135m"])
def test_the_small_version_passes(tmp_path, only):
    command = ["make", "qualify", f"OUT={tmp_path}", f"ONLY={only}", "MINUTES=9", f"PYTHON={sys.executable}"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert sum(line["status"] == "pass" for line in read(tmp_path)) > 1  # the first is the environment


def entry(tool, *rates, first_loss=2.0, failure=None):
    runs = [{"rate": rate, "first_loss": first_loss} for rate in rates]
    return {"contender": {"tool": tool}, "runs": runs, "failure": failure}


@pytest.mark.parametrize(
    ("entries", "gpu", "fault"),
    [
        ([entry("ftkit", 120), entry("trl", 90), entry("trl", failure="out of memory")], "NVIDIA H100", None),
        ([entry("ftkit", 95), entry("trl", 90)], "NVIDIA A100", None),
        ([entry("ftkit", 50), entry("trl", 90)], "", None),
        ([entry("ftkit", 95), entry("trl", 90)], "NVIDIA H100", "below 100"),
        ([entry("ftkit", 120), entry("trl", 90), entry("trl", 130)], "NVIDIA A100", "slower than TRL"),
        ([entry("ftkit", 120), entry("trl", 90, first_loss=2.1)], "", "first losses differ"),
        ([entry("ftkit", 120), entry("ftkit", failure="crash"), entry("trl", 90)], "", "ftkit failed"),
        ([entry("ftkit", 120), entry("trl", failure="crash")], "", "no setting of TRL ran"),
    ],
)
def test_the_verdict_on_a_benchmark(entries, gpu, fault):
    if fault is None:
        assert judge(entries, "the table", 100, gpu).endswith("the table")
    else:
        with pytest.raises(Failed, match=f"(?s){fault}.*the table"):
            judge(entries, "the table", 100, gpu)


def test_a_gpus_trace_is_summed_up_by_kernel(tmp_path):
    spans = [
        ("cpu_op", "aten::linear", 0, 50),
        ("cpu_op", "aten::mm", 10, 20),
        ("cuda_runtime", "cudaStreamSynchronize", 60, 5),
        ("kernel", "gemm", 20, 1000),
        ("kernel", "gemm", 2000, 2000),
        ("gpu_memcpy", "Memcpy DtoH", 5000, 1000),
    ]
    events = [dict(zip(("cat", "name", "ts", "dur"), span, strict=True)) | {"ph": "X", "tid": 1} for span in spans]
    (trace := tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    summary = summarise_trace(trace, step_seconds=0.01)
    assert (
        "3 kernels and copies in 4.0 ms, which is 40% of a step. The host called 1 operations, and waited 1" in summary
    )
    assert "| `gemm` | 2 | 3.0 | 75% |" in summary


def test_only_the_wheels_that_this_python_needs_are_unpacked(tmp_path):
    needs = {
        "absent-9.0": ["psutil>=900", "jinja2", "absent_extra; extra == 'more'"],
        "psutil-900.0": [],  # installed, but too old for `absent`
        "jinja2-900.0": ["pytest==900.0"],  # the installed one will do, so its own needs must stay as they are
        "pytest-900.0": [],
        "absent_extra-9.0": [],
    }
    for package, lines in needs.items():
        name, version = package.split("-")
        fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {line}" for line in lines)]
        with zipfile.ZipFile(tmp_path / f"{package}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{package}.dist-info/METADATA", "\n".join(fields))
    (tmp_path / "requirements.txt").write_text("absent\njinja2>=3\nnot_carried\n")
    assert missing_here(tmp_path) == ["absent==9.0", "psutil==900.0"]
