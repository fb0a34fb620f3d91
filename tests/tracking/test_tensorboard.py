"""The event files, read by TensorBoard's own reader."""

import importlib.util

import pytest

from ftkit.config.compose import compose
from ftkit.errors import UserError
from ftkit.train.tracking.checks import check_trackers
from ftkit.train.tracking.lines import Follower
from ftkit.train.tracking.tensorboard_log import _markdown
from tests.support.resuming import auto, checkpoint, died_after


def test_each_step_is_there_once_after_any_resume(cases):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    words = (
        "tensorboard.enabled=true",
        "samples.count=2",
        "samples.max_new_tokens=2",
        f"dataset.val_path={cases.data}",
    )
    words += ("eval.every_steps=2", "checkpoint.every_steps=1", "checkpoint.keep_last=null")
    first = cases.train("llama", 2, *words)
    resumes = (auto(died_after(cases, first, 1)), [f"resume={checkpoint(first, 2)}"])
    for result in (first, *(cases.train("llama", 1, *words, *each, "optimizer.lr=0.02") for each in resumes)):
        events = reader.EventAccumulator(str(result.folder / "tensorboard")).Reload()
        for name, steps in (("loss", [1, 2, 3]), ("lr", [1, 2, 3]), ("eval_loss", [0, 2, 3])):
            assert [event.step for event in events.Scalars(name)] == steps
            logged = [line[name] for line in result.lines if name in line]
            assert [event.value for event in events.Scalars(name)] == pytest.approx(logged)
        assert [event.step for event in events.Tensors("samples/text_summary")] == [2, 3]


def test_a_sample_stays_text():
    plugin_util = pytest.importorskip("tensorboard.plugin_util")
    text = "<b>a</b>\r![b](c)\n\n# d"
    page = plugin_util.markdown_to_safe_html(_markdown(dict.fromkeys(("prompt", "expected", "answer"), text)))
    assert page.count("&lt;b&gt;a") == page.count("![b](c)") == page.count("# d") == 3


def test_the_missing_extra_is_named(monkeypatch):
    config = compose(["tensorboard.enabled=true"]).config
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"pip install 'ftkit\[tensorboard\]'"):
        check_trackers(config)


def test_a_line_is_followed_only_once_it_is_whole(tmp_path):
    follower = Follower(file := tmp_path / "lines")
    assert follower.new_lines() == []
    with file.open("wb", buffering=0) as growing:
        growing.write(b'{"step": 1}\n{"st')
        assert follower.new_lines() == [{"step": 1}]
        growing.write(b'ep": 2}\n')
        assert follower.new_lines() == [{"step": 2}]
    follower.close()
