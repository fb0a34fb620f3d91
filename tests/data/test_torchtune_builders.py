import sys

import pytest

from ftkit.data.sources.torchtune_builders import BUILDERS
from ftkit.errors import UserError
from tests.data.tiny import assistant, chat, turn, user


@pytest.fixture
def built(pipeline):
    def prepare(builder, rows, pairs=False, keys=(), **arguments):
        files = {"source": "json", "data_files": pipeline.write(rows), "cache_dir": str(pipeline.folder / "hub")}
        return pipeline.prepare(
            path=f"torchtune:{builder}", builder_kwargs=files | arguments, pairs=pairs, **dict(keys)
        )

    return prepare


@pytest.mark.full
def test_the_table_is_torchtunes_text_builders():
    from torchtune import datasets

    assert set(BUILDERS) == {name for name in datasets.__all__ if name.endswith("_dataset")}


@pytest.mark.full
def test_alpaca_keeps_its_prompt_and_its_mask(pipeline, built):
    from torchtune.data import AlpacaToMessages

    row = {"instruction": "Add.", "input": "1 2", "output": "3"}
    expected = turn(AlpacaToMessages()(row)["messages"][0].text_content, "3")
    assert pipeline.show(built("alpaca_dataset", [row], train_on_input=False).train) == [expected]
    assert pipeline.show(built("alpaca_dataset", [row]).train) == [f"⟦{expected.replace('⟦', '').replace('⟧', '')}⟧"]


@pytest.mark.full
def test_a_new_system_prompt_stays_masked_when_inputs_are_trained(pipeline, built):
    style = {"conversation_column": "messages", "conversation_style": "openai"}
    data = built("chat_dataset", [chat("q", "a")], new_system_prompt="S", train_on_input=True, **style)
    assert pipeline.show(data.train) == [
        "<|im_start|>system\nS<|im_end|>\n⟦<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|>\n⟧"
    ]


@pytest.mark.full
def test_pairs_texts_and_splits(pipeline, built):
    row = {"chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]}
    data = built("preference_dataset", [row], pairs=True)
    assert pipeline.show(data.train) + pipeline.show(data.train_rejected) == [turn("q", "a"), turn("q", "b")]
    splits = {"split": "train[:2]", "val_split": "train[2:]"}
    data = built("text_completion_dataset", [{"page": text} for text in "abc"], keys=splits, column="page")
    assert pipeline.show(data.train) == ["⟦a</s>⟧", "⟦b</s>⟧"]
    assert pipeline.show(data.validation) == ["⟦c</s>⟧"]


@pytest.mark.full
def test_faults_name_the_row_or_the_key(built):
    rows = [{"conversations": [{"from": who, "value": "q"}, {"from": "gpt", "value": "a"}]} for who in ("human", "x")]
    with pytest.raises(UserError, match=r"torchtune:slimorca_dataset:2: .*KeyError"):
        built("slimorca_dataset", rows)
    assert len(built("slimorca_dataset", rows, keys={"on_error": "skip"}).train) == 1
    with pytest.raises(UserError, match=r"conversation_column.*dataset.builder_kwargs"):
        built("chat_dataset", rows)
    with pytest.raises(UserError, match="instruct_dataset:1 has an image"):
        built("instruct_dataset", [{"input": "q", "output": "a", "image": "cat.png"}])


@pytest.mark.parametrize(
    ("builder", "arguments", "message"),
    [
        ("alpaca", {}, "Did you mean alpaca_dataset"),
        ("os.system", {}, "none of torchtune's text builders"),
        ("alpaca_dataset", {"packed": True}, "Remove dataset.builder_kwargs.packed"),
        ("alpaca_dataset", {"source": "pandas"}, "unpickle"),
        ("alpaca_dataset", {"packed": False}, r"pip install 'ftkit\[torchtune\]'"),
    ],
)
def test_refusals_come_before_the_import(built, monkeypatch, builder, arguments, message):
    monkeypatch.setitem(sys.modules, "torchtune", None)
    with pytest.raises(UserError, match=message):
        built(builder, [], **arguments)


def test_arguments_without_a_builder(pipeline):
    with pytest.raises(UserError, match=r"builder_kwargs needs dataset\.path=torchtune:"):
        pipeline.prepare([chat("q", "a")], builder_kwargs={"source": "json"})
