"""Each set of a mix has a label, validation data and a share of its own."""

import pytest

from ftkit.errors import UserError
from tests.data.tiny import chat, turn


@pytest.fixture
def file(pipeline):
    def write(name, count, start=0):
        return pipeline.write([chat(f"{name[0]}{number}", "x") for number in range(start, start + count)], name)

    return write


def curves(pipeline, data):
    shown = pipeline.show(data.validation)
    return {own.label: (round(own.weight, 3), [shown[index] for index in own.indices]) for own in data.validation_sets}


def test_each_set_validates_on_its_own_rows_with_its_own_prompt(pipeline, file, told):
    file("b/train.jsonl", 5), file("b/test.jsonl", 1, 90)
    mix = [
        {
            "path": file("a.jsonl", 5),
            "weight": 3,
            "label": "new",
            "val_path": file("av.jsonl", 1, 70),
            "system_prompt": "s",
        },
        {"path": str(pipeline.folder / "b"), "val_split": "test"},
        {"path": file("c.jsonl", 5)},
    ]
    own = {"new": ["<|im_start|>system\ns<|im_end|>\n" + turn("a70", "x")], "1": [turn("b90", "x")]}
    assert curves(pipeline, data := pipeline.prepare(mix=mix)) == {"new": (0.75, own["new"]), "1": (0.25, own["1"])}
    assert "eval_loss/new: 1 example, 75% of eval_loss" in told(data)

    others = curves(pipeline, pipeline.prepare(mix=mix, val_path=file("v.jsonl", 1)))
    assert others == {"new": (0.6, own["new"]), "1": (0.2, own["1"]), "val_path": (0.2, [turn("v0", "x")])}
    drawn = pipeline.prepare(mix=mix, val_fraction=0.2)
    assert [(own.label, len(own.indices)) for own in drawn.validation_sets] == [("new", 1), ("1", 1), ("2", 1)]
    assert drawn.summary.available == (5, 5, 4)


def test_without_weights_a_set_counts_by_its_size(pipeline, file):
    data = pipeline.prepare(mix=[{"path": file("a.jsonl", 30)}, {"path": file("b.jsonl", 10)}], val_fraction=0.1)
    assert [(own.weight, own.indices) for own in data.validation_sets] == [(0.75, range(3)), (0.25, range(3, 4))]


def test_val_split_applies_to_each_set(pipeline, file):
    mix = [{"path": file("a.jsonl", 3)}, {"path": file("b.jsonl", 3)}]
    data = pipeline.prepare(mix=mix, split="train[:2]", val_split="train[2:]")
    assert curves(pipeline, data) == {"0": (0.5, [turn("a2", "x")]), "1": (0.5, [turn("b2", "x")])}


def test_val_path_gets_the_system_prompt_of_the_mix(pipeline, file):
    mix = [{"path": file(name, 2), "system_prompt": "s"} for name in ("a.jsonl", "b.jsonl")]
    mix.append({"path": pipeline.write([{"text": "t"}], "text.jsonl")})
    data = pipeline.prepare(mix=mix, val_path=(held := file("v.jsonl", 1)))
    assert pipeline.show(data.validation)[0].startswith("<|im_start|>system\ns") and not data.validation_sets
    mix[0]["system_prompt"] = "other"
    with pytest.raises(UserError, match="different system prompts"):
        pipeline.prepare(mix=mix, val_path=held)
    assert pipeline.show(pipeline.prepare(mix=mix, val_path=held, system_prompt="").validation) == [turn("v0", "x")]


@pytest.mark.parametrize(("size", "counts"), [("largest", [90, 90]), ("smallest", [3, 3]), (20, [10, 10])])
def test_a_large_set_can_be_sampled_down(pipeline, file, told, size, counts):
    mix = [{"path": file("a.jsonl", 90), "weight": 1}, {"path": file("b.jsonl", 3)}]
    data, other = (pipeline.prepare(mix=mix, mix_size=size, seed=seed) for seed in (0, 1))
    assert [len(indices) for _, indices in data.train.picks] == counts
    assert len(set(data.train.picks[0][1])) == counts[0]
    assert (data.train.fingerprint == other.train.fingerprint) == (size == "largest")
    assert ("set dataset.mix_size" if size == "largest" else f"sampled down to {counts[0]} of 90") in told(data)


@pytest.mark.parametrize(
    ("entry", "keys", "message"),
    [
        ({"label": "0"}, {}, r"mix\[1\].label=0 is taken"),
        ({"label": "a/b"}, {}, "names a metric"),
        ({}, {"mix_size": "smallest"}, "needs a dataset.mix with weights"),
        ({"weight": 0.01}, {"mix_size": 5}, r"mix\[1\] would get no example"),
        ({"val_split": "train"}, {}, r"validation data of dataset.mix\[1\] is also trained on"),
        ({"val_path": "absent.jsonl"}, {}, r"dataset.mix\[1\].val_path=absent.jsonl does not exist"),
    ],
)
def test_refusals(pipeline, file, entry, keys, message):
    with pytest.raises(UserError, match=message):
        pipeline.prepare(mix=[{"path": file("a.jsonl", 3)}, {"path": file("b.jsonl", 3)} | entry], **keys)
