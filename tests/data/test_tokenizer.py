import dataclasses
import json

import pytest

from ftkit.config.compose import compose
from ftkit.config.schema import LoraConfig
from ftkit.data.prepare import prepare_data
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from tests.data.tiny import CHATML, VOCABULARY, byte_tokenizer, chat, write_model


def test_own_template_and_added_tokens_are_used_saved_and_loaded_from_an_adapter(pipeline):
    write_model(pipeline.model, byte_tokenizer(None))
    template = pipeline.write("\ufeff" + CHATML.replace("<|im_end|>", "<stop>").replace("\n", "\r\n"), "own.jinja")
    config = pipeline.config(path=pipeline.write([chat("q", "a")]), chat_template=template, added_tokens=["<stop>"])
    tokenizer = load_tokenizer(config)
    example = prepare_data(config, tokenizer).train[0]
    assert example.labels[-3:].tolist() == [tokenizer.convert_tokens_to_ids("a"), VOCABULARY, -100]

    adapter = pipeline.write(json.dumps({"peft_type": "LORA"}), "run/adapter/adapter_config.json")
    tokenizer.save_pretrained(adapter.removesuffix("adapter_config.json"))
    later = dataclasses.replace(
        pipeline.config(added_tokens=["<stop>"]), lora=LoraConfig(init_from=f"{pipeline.folder}/run")
    )
    loaded = load_tokenizer(later)
    assert loaded.apply_chat_template(chat("q", "a")["messages"])["input_ids"] == example.input_ids.tolist()
    assert len(loaded) == VOCABULARY + 1


def test_model_without_tokenizer_files(pipeline):
    assert load_tokenizer(pipeline.config()) is None
    with pytest.raises(UserError, match="added_tokens needs a tokenizer"):
        load_tokenizer(pipeline.config(added_tokens=["<a>"]))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"chat_template": "none.jinja"}, "Cannot read"),
        ({"chat_template": CHATML}, "path of a file"),
        ({"added_tokens": [" "]}, "blank"),
    ],
)
def test_wrong_keys(pipeline, keys, message):
    write_model(pipeline.model, byte_tokenizer())
    with pytest.raises(UserError, match=message):
        load_tokenizer(pipeline.config(**keys))


def test_damaged_tokenizer(pipeline):
    pipeline.write("{", "model/tokenizer.json")
    with pytest.raises(UserError, match="Cannot load the tokenizer"):
        load_tokenizer(pipeline.config())


@pytest.mark.full
def test_default_model_on_the_sample(pipeline):
    config = compose([]).config
    pipeline.tokenizer = load_tokenizer(config)
    first = pipeline.show(prepare_data(config, pipeline.tokenizer).train)[0]
    assert first.endswith("assistant\n⟦Ahoy, matey! Tokyo be the capital of Japan. Fair winds to ye!<|im_end|>⟧\n")


def test_the_bare_template_writes_no_headings(pipeline):
    write_model(pipeline.model, byte_tokenizer())
    file = pipeline.write('{"prompt": "Six?", "completion": "6"}', "rows.jsonl")
    config = pipeline.config(path=str(file), chat_template="builtin:bare", system_prompt="Count.")
    tokenizer = pipeline.tokenizer = load_tokenizer(config)
    shown = pipeline.show(prepare_data(config, tokenizer).train)
    assert shown == [f"{tokenizer.bos_token or ''}Count.\nSix?\n⟦6{tokenizer.eos_token}⟧"]
