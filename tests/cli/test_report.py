"""`ftkit report`, through the real entry point and in a real browser."""

import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import yaml

from ftkit.cli.report import main
from ftkit.errors import UserError
from ftkit.train.tracking.lines import SAMPLES_FILE

MARKUP = "<img src=x onerror=\"document.title='run'\">&amp;{{ 7 * 7 }}"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.tables = [], [], {}
        self._rows = None
        self.feed(source)
        self.data = json.loads(re.search(r'application/json">(.*?)</script>', source)[1])

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "table":
            self._rows = self.tables[dict(attributes)["id"]] = []
        elif tag == "tr":
            self._rows.append([])

    def handle_endtag(self, tag):
        self._rows = None if tag == "table" else self._rows

    def handle_data(self, text):
        if text := text.strip():
            self.texts.append(text)
            if self._rows:
                self._rows[-1].append(text)

    def lines(self, metric):
        return next(chart["lines"] for chart in self.data["charts"] if chart["metric"] == metric)


def write_run(folder, losses=(3, 2, 1), config=None, tail="", **metrics):
    folder.mkdir(parents=True)
    lines = [{"step": step, "loss": loss, **metrics} for step, loss in enumerate(losses, 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + tail)
    (folder / "config.yaml").write_text(yaml.safe_dump(config or {"seed": 0}))
    return folder


def report(tmp_path, *runs):
    main([*map(str, runs), "-o", str(tmp_path / "page.html")])
    return Page((tmp_path / "page.html").read_text(encoding="utf-8"))


def test_the_command_compares_real_runs_without_torch(cases, tmp_path):
    words = (f"dataset.val_path={cases.data}", "samples.count=1", "samples.max_new_tokens=2")
    runs = [cases.train("llama", 1, *words, f"optimizer.lr={rate}") for rate in (0.01, 0.02)]
    command = [sys.executable, "-X", "importtime", "-m", "ftkit.cli.main", "report", *(run.folder for run in runs)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout == "report.html\n" and "jinja2" in imported and not imported & {"torch", "numpy", "wandb"}
    page = Page(source := (tmp_path / "report.html").read_text(encoding="utf-8"))
    for metric in ("loss", "eval_loss", "grad_norm", "lr", "tokens_per_second", "peak_memory_gib"):
        for line, run in zip(page.lines(metric), runs, strict=True):
            logged = [each[metric] for each in run.lines if metric in each]
            assert [value for _, value in line] == pytest.approx(logged, rel=1e-5)
    names = [run.folder.name for run in runs]
    assert page.tables["differences"] == [["Run", "optimizer.lr"], [names[0], "0.01"], [names[1], "0.02"]]
    assert ["train.compile", "auto: false"] in page.tables["shared"] and "unfinished" not in page.texts
    assert page.texts.count("Prompt") == 1 and source.count('class="text answer"') == 2
    assert not re.search(r"https?:|\b(src|href)=|@import", source)


def test_a_sweeps_folder_with_unfinished_and_damaged_runs(tmp_path, capsys):
    sweep = tmp_path / "sweep"
    write_run(sweep / "rank=16", tail='{"step": 4, "lo', reward_accuracy=0.5)
    (sweep / "rank=16" / "plan.json").write_text('{"steps": {"value": 9}}')
    write_run(sweep / "rank=8", [1, float("nan"), 3], tail='\0\0\n{"step": 3, "loss": 4}\n')
    (sweep / "rank=8" / "config.yaml").write_text("a: &a [1]\nb: *a")
    write_run(tmp_path / "other" / "rank=8", [])
    page = report(tmp_path, sweep, sweep / "rank=16", tmp_path / "other")
    assert page.data["names"] == ["sweep/rank=8", "rank=16", "other/rank=8"]
    assert page.lines("loss") == [[[1, 1], [3, 4]], [[1, 3], [2, 2], [3, 1]], []]
    assert [len(line) for line in page.lines("reward_accuracy")] == [0, 3, 0]
    assert page.tables["runs"][2][:4] == ["rank=16", "unfinished", "3 of 9", "1.0000"]
    said = capsys.readouterr().err
    assert said.count("warning: sweep/rank=8") == said.count("warning") == 3 and "Line 4" in said


def test_a_long_run_keeps_its_spike_in_few_points(tmp_path):
    losses = [2.0] * 50_001
    losses[31_234] = 90.0
    page = report(tmp_path, write_run(tmp_path / "long", losses, tokens=10))
    (line,) = page.lines("loss")
    assert len(line) <= 600 and line[-1][0] == 50_001 and max(point[3] for point in line) == 90
    assert page.data["totals"]["tokens"][0][-1] == [50_001, 500_010]


def marked_up_runs(tmp_path):
    text = f"</script><!--{MARKUP}"
    runs = [write_run(tmp_path / "runs" / MARKUP, config={text: text}, **{text: 1}), write_run(tmp_path / "runs" / "b")]
    sample = {"step": 3, "origin": text, "prompt": text, "expected": "\ud800\u202e", "answer": text}
    (runs[0] / SAMPLES_FILE).write_text(json.dumps(sample) + "\n")
    return runs, text


def test_names_keys_and_samples_stay_text(tmp_path):
    runs, text = marked_up_runs(tmp_path)
    page = report(tmp_path, *runs)
    tags = [tag for tag, _ in page.tags]
    assert "img" not in tags and tags.count("script") == 2
    assert page.texts.count(text) == 6 and page.texts.count(MARKUP) == 3 and r"\ud800\u202e" in page.texts


def test_mistakes_are_named_and_only_a_report_is_replaced(tmp_path):
    for wrong, message in ((tmp_path / "missing", "does not exist"), (tmp_path, "no run in")):
        with pytest.raises(UserError, match=message):
            report(tmp_path, wrong)
    run = write_run(tmp_path / "run")
    assert report(tmp_path, run).data == report(tmp_path, run / "metrics.jsonl").data
    with pytest.raises(UserError, match="--output"):
        main([str(run), "-o", str(run / "config.yaml")])
    assert (run / "config.yaml").read_text() == "seed: 0\n"


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_draws_the_curves(tmp_path):
    report(tmp_path, *marked_up_runs(tmp_path)[0])
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=200).stdout)
    curves = [attributes["points"] for _, attributes in page.tags if attributes.get("class") == "curve"]
    assert len(curves) == 3 and "ftkit: 2 runs" in page.texts
    xs, ys = zip(*(map(float, point.split(",")) for point in curves[0].split()), strict=True)
    assert xs[0] < xs[1] < xs[2] and ys[0] < ys[1] < ys[2]  # the loss falls


def test_a_missing_argument_is_one_message():
    with pytest.raises(UserError, match="See ftkit report --help"):
        main([])
