"""Nothing is cut in the middle."""

import re

import pytest

from ftkit.errors import UserError
from tests.data.tiny import VOCABULARY, byte_tokenizer, chat, trl_template, turn, write_model

SHORT = [chat(f"q{number}", "a") for number in range(19)]


def test_the_default_limit_is_the_models_and_windows_stay_at_4096(pipeline):
    assert pipeline.shown([chat("q", "a" * 5000)]) == [turn("q", "a" * 5000)]
    assert pipeline.prepare([{"text": "a" * 5000}]).train.lengths.tolist() == [4096, 905]
    assert pipeline.prepare([{"text": "a" * 5000}], max_seq_len=8000).train.lengths.tolist() == [5001]
    write_model(pipeline.model, model_type="mamba", vocab_size=VOCABULARY)
    assert pipeline.shown([chat("q", "a" * 9000)]) == [turn("q", "a" * 9000)]


@pytest.mark.parametrize(("limit", "turns"), [(23, 1), (44, 1), (46, 2), (100, 2), (200, 3)])
def test_a_long_chat_is_cut_after_its_last_whole_answer(pipeline, limit, turns):
    exchanges = [("q", "a"), ("r", "b"), ("s", "c" * 99)]
    row = chat(*(text for exchange in exchanges for text in exchange))
    assert pipeline.shown([row], max_seq_len=limit) == ["".join(turn(*exchange) for exchange in exchanges[:turns])]


def test_the_line_feed_after_the_end_token_need_not_fit(pipeline):
    assert pipeline.shown([chat("q", "a")], max_seq_len=22) == [turn("q", "a").rstrip("\n")]


def test_with_every_token_trained_the_cut_is_after_an_answer_too(pipeline):
    (shown,) = pipeline.shown([chat("q", "a", "r", "b" * 99)], max_seq_len=60, train_on="all")
    assert shown == f"⟦{re.sub('[⟦⟧]', '', turn('q', 'a'))}⟧"


def test_a_turn_that_fits_stays_when_an_earlier_one_with_long_reasoning_does_not(pipeline):
    pipeline.tokenizer = byte_tokenizer(trl_template("qwen3"))
    row = chat("q", f"<think>{'x' * 99}</think>a", "r", "b")
    (shown,) = pipeline.shown([row], max_seq_len=80)
    assert shown.endswith("b<|im_end|>⟧\n")


@pytest.mark.parametrize(
    ("row", "keys", "remark"),
    [
        (chat("q", "a" * 99), {}, "as longer than"),
        (chat("q", "a", "r", "b" * 99), {"train_on": "last"}, "as longer than"),
        (chat("q", " "), {}, "for an empty answer"),
        (chat("q", "<think>why</think>"), {}, "for an empty answer"),
        (chat("q", "a", "r", ""), {}, "for an empty answer"),
    ],
)
def test_one_row_in_twenty_may_be_left_out_and_no_more(pipeline, told, row, keys, remark):
    data = pipeline.prepare([*SHORT, row], max_seq_len=60, **keys)
    assert len(data.train) == 19
    assert re.search(rf"1 row left out {remark}.*data.jsonl:20", told(data))
    with pytest.raises(UserError, match=r"1 of the 19 rows .* over 5%.*data.jsonl:19.*dataset.max_left_out=1"):
        pipeline.prepare([*SHORT[1:], row], max_seq_len=60, **keys)
    assert len(pipeline.prepare([*SHORT[1:], row], max_seq_len=60, max_left_out=1, **keys).train) == 18


def test_an_empty_cell_is_an_empty_answer(pipeline):
    table = "prompt,completion\n" + "q,a\n" * 19 + "q,\n"
    assert len(pipeline.prepare(table, "a.csv").train) == 19
    assert len(pipeline.prepare(table + "q,\n" * 9, "a.csv", on_error="skip").train) == 19


@pytest.mark.parametrize("side", ["chosen", "rejected"])
def test_a_pair_that_does_not_fit_is_left_out_whole(pipeline, side):
    rows = [{"prompt": f"q{number}", "chosen": "a", "rejected": "b"} for number in range(20)]
    data = pipeline.prepare([rows[0] | {side: "c" * 99}, *rows[1:]], pairs=True, max_seq_len=60)
    assert pipeline.show(data.train) == [turn(f"q{number}", "a") for number in range(1, 20)]
    assert pipeline.show(data.train_rejected) == [turn(f"q{number}", "b") for number in range(1, 20)]


def test_rows_of_tokens_keep_whole_answers_and_unlabelled_ones_become_windows(pipeline):
    row = {"input_ids": [5, 6, 7, 8, 9, 10, 11], "labels": [-100, 6, 7, -100, 9, 10, 11]}
    for limit, length in ((3, 3), (6, 3), (7, 7)):
        assert pipeline.prepare([row], max_seq_len=limit).train.lengths.tolist() == [length]
    with pytest.raises(UserError, match="every answer would be cut off"):
        pipeline.prepare([row], max_seq_len=2)
    assert pipeline.prepare([{"input_ids": row["input_ids"]}], max_seq_len=4).train.lengths.tolist() == [4, 3]
