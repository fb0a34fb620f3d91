import json

import pytest
from tokenizers import processors

from ftkit.cli.data import main
from ftkit.data.example import MASK_LATER as LATER
from ftkit.errors import UserError
from tests.data.tiny import VOCABULARY, byte_tokenizer, chat, write_model


@pytest.fixture
def encoder(pipeline):
    pipeline.tokenizer = byte_tokenizer(None)
    frame = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    pipeline.tokenizer.backend_tokenizer.post_processor = frame
    return pipeline


def listed(data):
    return [(example.input_ids.tolist(), example.labels.tolist()) for example in data.train]


def test_text_is_framed_and_truncated_as_the_tokenizer_would(encoder):
    rows = [{"text": text, "category": "x"} for text in ("ab", " ", "abcdefgh")]
    ids = encoder.tokenizer(["ab", "abcdefgh"], truncation=True, max_length=5)["input_ids"]
    assert listed(encoder.prepare(rows, masked=True, max_seq_len=5, on_overflow="truncate")) == [
        (ids[0], [-100, LATER, LATER, -100]),
        (ids[1], [-100, LATER, LATER, LATER, -100]),
    ]


def test_a_long_text_becomes_windows_that_each_have_the_special_tokens(encoder):
    data = encoder.prepare([{"text": "abcdefgh"}], masked=True, max_seq_len=5)
    assert [ids for ids, _ in listed(data)] == encoder.tokenizer(["abc", "def", "gh"])["input_ids"]
    assert listed(data)[2][1] == [-100, LATER, LATER, -100]
    assert encoder.prepare([{"text": "a" * 5000}], masked=True).train.lengths.tolist() == [4096, 908]


def test_no_end_token_is_added(pipeline):
    assert listed(pipeline.prepare([{"text": "ab"}], masked=True))[0][0] == pipeline.tokenizer("ab")["input_ids"]


def test_given_labels_stay_and_the_first_counts(encoder):
    data = encoder.prepare([{"input_ids": [7, 8, 1], "labels": [9, -100, -100]}], masked=True)
    assert listed(data) == [([7, 8, 1], [9, -100, -100])]
    assert data.train.column("supervised").tolist() == [1]
    with pytest.raises(UserError, match="labels holds -1"):
        encoder.prepare([{"input_ids": [7, 8], "labels": [9, LATER]}], masked=True)


def test_roberta_without_a_tokenizer(pipeline):
    special = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    write_model(pipeline.model, model_type="roberta", vocab_size=VOCABULARY, max_position_embeddings=6, **special)
    pipeline.tokenizer = None
    data = pipeline.prepare([{"input_ids": [0, 5, 6, 7, 8, 2]}], masked=True)
    assert listed(data) == [(ids, [-100, LATER, LATER, -100]) for ids in ([0, 5, 6, 2], [0, 7, 8, 2])]


@pytest.mark.parametrize("row", [chat("q", "a"), {"prompt": "q", "chosen": "a", "rejected": "b"}])
def test_chats_and_pairs_are_refused(encoder, row):
    with pytest.raises(UserError, match="masked-language modelling takes text or input_ids"):
        encoder.prepare([row], masked=True)


def test_the_command_prepares_data_as_the_recipe_does(encoder, capsys):
    write_model(encoder.model, encoder.tokenizer)

    def printed(recipe, row):
        encoder.write("# @package _global_\nseed: 0", f"own/recipe/{recipe}.yaml")
        paths = [f"model.path={encoder.model}", f"dataset.path={encoder.write([row])}"]
        main([f"recipe={recipe}", *paths, "--json", "--config-dir", str(encoder.folder / "own")])
        return json.loads(capsys.readouterr().out)

    assert printed("lora_mlm_distributed", {"text": "a"})["labels"] == [-100, LATER, -100]
    assert "rejected_labels" in printed("lora_dpo_distributed", {"prompt": "q", "chosen": "a", "rejected": "b"})


def test_token_types_are_refused(encoder):
    rows = [{"input_ids": [7, 8], "labels": [9, -100], "token_type_ids": types} for types in ([0, 0], [0, 1])]
    with pytest.raises(UserError, match=r"data.jsonl:2: .*token_type_ids other than 0"):
        encoder.prepare(rows, masked=True)
    assert len(encoder.prepare(rows, masked=True, ignore_columns=["token_type_ids"]).train) == 2
