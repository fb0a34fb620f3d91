"""Models and data sets from a hub that fails, moves on, or cannot be reached."""

import io
import json
import multiprocessing
import os
import shutil
import time

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ftkit.config.schema import ModelConfig
from ftkit.errors import UserError
from ftkit.runtime import hub as hub_module
from ftkit.runtime.hub import model_folder
from tests.data.tiny import turn
from tests.support import pictures
from tests.support.hub import Hub, as_a_new_process

MODEL = ModelConfig("owner/model")
INDEX = json.dumps({"weight_map": {"a": "weights/one.safetensors", "b": "two.safetensors"}}).encode()
SHARDED = {"config.json": b"{}", "model.safetensors.index.json": INDEX, "model-unused.safetensors": b"0"}
SHARDED |= {"weights/one.safetensors": b"1", "two.safetensors": b"22"}


def rows(numbers):
    return [{"prompt": "q", "completion": str(number)} for number in numbers]


def jsonl(content):
    return "".join(json.dumps(row) + "\n" for row in content).encode()


def parquet(content):
    pq.write_table(pa.Table.from_pylist(content), file := io.BytesIO())
    return file.getvalue()


def shown(numbers):
    return [turn("q", number) for number in numbers]


@pytest.fixture
def hub(tmp_path):
    with Hub() as server, server.in_this_process(tmp_path / "home"):
        yield server


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(time, "sleep", (seconds := []).append)
    return seconds


def start_afresh(hub, tmp_path):
    shutil.rmtree(tmp_path / "home", ignore_errors=True)
    huggingface_hub._tree_cache._IN_MEMORY_TREE_CACHE.clear()
    hub.requests.clear()
    as_a_new_process()


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    as_a_new_process()


@pytest.mark.parametrize("single", [False, True])
def test_the_weights_are_those_that_transformers_would_load(hub, single):
    hub.push(MODEL.path, SHARDED | ({"model.safetensors": b"3"} if single else {}))
    model_folder(MODEL)
    assert not [name for name in hub.downloads if name.endswith("safetensors")]
    model_folder(MODEL, weights=True)
    weights = sorted(name for name in hub.downloads if name.endswith("safetensors"))
    assert weights == (["model.safetensors"] if single else ["two.safetensors", "weights/one.safetensors"])


@pytest.mark.parametrize("status", [503, pytest.param(429, marks=pytest.mark.full)])
def test_any_one_request_may_fail(hub, pipeline, tmp_path, waits, status):
    card = b"---\nconfigs:\n- config_name: default\n  data_files:\n  - {split: train, path: 'rows/*'}\n---\n"
    hub.push(MODEL.path, SHARDED)
    hub.push(
        "owner/set", {"README.md": card, "rows/a.parquet": parquet(rows([1])), "rows/b.parquet": parquet(rows([2]))}
    )

    def start():
        start_afresh(hub, tmp_path)
        assert (model_folder(MODEL, weights=True) / "two.safetensors").read_bytes() == b"22"
        assert pipeline.shown(path="owner/set", split="train[50%:]") == shown([2])

    start()
    for failing in range(len(hub.requests)):
        hub.fault = lambda number, *_, failing=failing: status * (number == failing)
        start()


def test_the_waits_grow_and_follow_the_hubs_advice_and_then_it_gives_up(hub, waits):
    hub.push(MODEL.path, SHARDED)
    hub.fault = lambda number, *_: (429, {"Retry-After": 100}) if number == 0 else 503
    with pytest.raises(UserError, match=r"the hub keeps failing \(HTTP status 503\). Start again later") as refusal:
        model_folder(MODEL)
    assert "login" not in str(refusal.value)
    assert waits[0] == 100 and waits[1:] == sorted(waits[1:]) and 60 < sum(waits[1:]) < 80


@pytest.mark.parametrize("failures", [2, 99])
def test_an_error_of_hf_xet_is_retried_and_explained(hub, monkeypatch, waits, failures):
    hub.push(MODEL.path, {"config.json": b"{}", "model.safetensors": b"1"})
    download = hub_module.hf_hub_download

    def failing(*arguments, dry_run, **options):
        if not dry_run and len(waits) < failures:
            raise RuntimeError("Data processing error: CAS service error")
        return download(*arguments, dry_run=dry_run, **options)

    monkeypatch.setattr(hub_module, "hf_hub_download", failing)
    if failures == 2:
        assert (model_folder(MODEL, weights=True) / "model.safetensors").is_file()
    else:
        with pytest.raises(UserError, match=r"keeps failing \(Data processing error"):
            model_folder(MODEL, weights=True)


def test_what_will_not_mend_is_not_retried(hub, pipeline, waits):
    hub.push("owner/set", {"train.jsonl": jsonl(rows([1]))})
    hub.push(MODEL.path, {name: content for name, content in SHARDED.items() if name != "two.safetensors"})
    for keys, message in [
        ({"path": "owner/other"}, "owner/other is not a file or a folder, and the hub has no such data set"),
        ({"path": "owner/set", "revision": "v2"}, "dataset.revision=v2 does not exist in owner/set"),
        ({"path": "owner/set", "name": "en"}, "dataset.name chooses a subset"),
    ]:
        with pytest.raises(UserError, match=message):
            pipeline.prepare(**keys)
    with pytest.raises(UserError, match=r"lacks the file two\.safetensors"):
        model_folder(MODEL, weights=True)
    assert not waits


def test_the_free_space_is_checked_before_any_weights_are_fetched(hub):
    commit = hub.push(MODEL.path, SHARDED)
    huge = (200, {"X-Repo-Commit": commit, "ETag": '"a"', "Content-Length": 2**50})
    hub.fault = lambda _, method, path: huge if method == "HEAD" and path.endswith("two.safetensors") else None
    with pytest.raises(UserError, match=r"needs 1,048,576.0 GiB of disk space.*HF_HOME"):
        model_folder(MODEL, weights=True)
    assert not [name for name in hub.downloads if name.endswith("safetensors")]


def test_one_rank_of_a_node_asks_the_hub(hub, pipeline, tmp_path, monkeypatch):
    hub.push(MODEL.path, SHARDED)
    hub.push("owner/set", {f"train-{number}.jsonl": jsonl(rows([number])) for number in range(3)})

    def rank():
        model_folder(MODEL, weights=True)
        assert pipeline.shown(path="owner/set", split="train[:2]") == shown([0, 1])

    def requests_of(count):
        start_afresh(hub, tmp_path)
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(count))
        ranks = [multiprocessing.get_context("fork").Process(target=rank) for _ in range(count)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(60)
        assert [process.exitcode for process in ranks] == [0] * count
        return sorted(hub.requests)

    assert requests_of(3) == requests_of(1)


@pytest.mark.parametrize("how", ["offline", "down"])
def test_what_was_prepared_runs_without_the_hub_after_a_newer_commit_was_seen(hub, pipeline, monkeypatch, waits, how):
    keys = {"path": "owner/set", "val_split": "test"}
    prepared = hub.push(MODEL.path, SHARDED)
    hub.push("owner/set", {"train.jsonl": jsonl(rows([1])), "test.jsonl": jsonl(rows([2]))})
    model_folder(MODEL, weights=True)
    pipeline.prepare(**keys)

    newer = hub.push(MODEL.path, SHARDED | {"two.safetensors": b"new"})
    hub.push("owner/set", {"train.jsonl": jsonl(rows([3])), "test.jsonl": jsonl(rows([4]))})
    as_a_new_process()
    assert model_folder(MODEL).name == newer and pipeline.shown(path="owner/set") == shown([3])

    as_a_new_process()
    go_offline(monkeypatch) if how == "offline" else setattr(hub, "fault", lambda *_: 503)
    shutil.rmtree(os.environ["FTKIT_CACHE"])  # only the hub's cache was copied to this node
    data = pipeline.prepare(**keys)
    assert model_folder(MODEL, weights=True).name == prepared
    assert pipeline.show(data.train) + pipeline.show(data.validation) == shown([1, 2])
    assert data.train.origin(0) == "owner/set/train.jsonl:1"


@pytest.mark.parametrize(
    ("kind", "split", "numbers", "shards"),
    [
        (jsonl, "train[:12]", range(12), [0, 1]),
        (jsonl, "train[:10]", range(10), [0]),
        (jsonl, "train[-11:]", range(29, 40), [2, 3]),
        (jsonl, "train[:50%]", range(20), [0, 1, 2, 3]),
        (parquet, "train[:25%]", range(10), [0]),
        (parquet, "train[15:22]", range(15, 22), [1, 2]),
        (parquet, "train[75%:]", range(30, 40), [3]),
        (parquet, "train[:1]+train[-1:]", [0, 39], [0, 3]),
    ],
)
def test_only_the_shards_of_a_slice_are_downloaded(hub, pipeline, monkeypatch, kind, split, numbers, shards):
    names = [f"data/train-0000{number}-of-00004.{kind.__name__}" for number in range(4)]
    hub.push("owner/set", {name: kind(rows(range(10 * at, 10 * at + 10))) for at, name in enumerate(names)})
    assert pipeline.shown(path="owner/set", split=split) == shown(numbers)
    assert sorted(hub.downloads) == [names[number] for number in shards]
    go_offline(monkeypatch)
    assert pipeline.shown(path="owner/set", split=split) == shown(numbers)


@pytest.mark.parametrize("table", ["train.jsonl", "data/rows.jsonl"])
def test_the_images_that_rows_name_are_fetched_and_no_others(hub, pipeline, monkeypatch, table):
    pipeline.tokenizer = pictures.write_model("idefics3", pipeline.model, weights=False).tokenizer
    files = {}
    for number, name in enumerate(["images/a.png", "images/b.png", "images/unused.png"]):
        pictures.noise(number).save(content := io.BytesIO(), "PNG")
        files[name] = content.getvalue()
    named = [row | {"image": f"images/{name}.png"} for row, name in zip(rows(range(3)), "abc", strict=True)]
    hub.push("owner/set", files | {table: jsonl(named)})
    with pytest.raises(UserError, match=r"jsonl:3: the image .*c\.png does not exist"):
        pipeline.prepare(path="owner/set")
    assert sorted(hub.downloads) == sorted([table, "images/a.png", "images/b.png"])
    pipeline.prepare(path="owner/set", on_error="skip")
    go_offline(monkeypatch)
    shutil.rmtree(os.environ["FTKIT_CACHE"])
    data = pipeline.prepare(path="owner/set", on_error="skip")
    assert [example.images[0].open().tobytes() for example in data.train] == [
        pictures.noise(n).tobytes() for n in (0, 1)
    ]


@pytest.mark.full
def test_torchtunes_builders_are_retried_for_the_hubs_faults_only(hub, pipeline, waits):
    hub.push("owner/set", {"train.jsonl": jsonl([{"text": "a"}])})
    hub.fault = lambda number, *_: 503 * (number < 2)
    builder = {"path": "torchtune:text_completion_dataset"}
    assert pipeline.shown(**builder, builder_kwargs={"source": "owner/set"}) == ["⟦a</s>⟧"]
    waits.clear()
    with pytest.raises(UserError, match="FileNotFoundError"):
        pipeline.prepare(**builder, builder_kwargs={"source": "json", "data_files": "absent.jsonl"})
    assert not waits
