"""Encoding word by word gives the ids and spans of encoding the whole text, or is not used."""

import json
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

import ftkit.data
from ftkit.data.encoding.text_encoder import TextEncoder
from ftkit.data.encoding.word_cache import word_cache_for

ATOMS = [
    "a",
    "the",
    "The",
    " ",
    " ",
    "  ",
    "\n",
    "\t",
    "\xa0",
    "\x1c",
    "1",
    "234",
    ".",
    "'s",
    "é",
    "e\u0301",
    "字",
    "😀",
    "<end>",
]
ATOMS += ["<", ">", "=", "-", "_", "/", "'"]
LLAMA_3 = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def byte_level(**options):
    return pre_tokenizers.ByteLevel(**{"add_prefix_space": False} | options)


def by_pattern(pattern):
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), byte_level(use_regex=False)])


def trained(pre_tokenizer, normalizer=None, added="<end>"):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.post_processor = pre_tokenizer, processors.ByteLevel(trim_offsets=True)
    backend.normalizer = normalizer
    trainer = trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator([one + other + one for one in ATOMS for other in ATOMS], trainer)
    backend.add_special_tokens([added])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@cache
def suitable(name):
    tokenizer = {
        "gpt2": lambda: trained(byte_level()),
        "digits": lambda: trained(pre_tokenizers.Sequence([pre_tokenizers.Digits(True), byte_level()])),
        "llama3": lambda: trained(by_pattern(LLAMA_3), normalizers.NFC(), AddedToken("<end>", lstrip=True)),
    }[name]()
    assert word_cache_for(tokenizer.backend_tokenizer) is not None
    return tokenizer, TextEncoder(tokenizer, ())


def check(tokenizer, encoder, text, start, end):
    tokenizer.backend_tokenizer.post_processor = None  # the encoder was made with it; the reference has true offsets
    whole = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ids, supervised = encoder.encode(text, [(start, end)])
    assert ids.tolist() == whole["input_ids"]
    assert supervised.tolist() == [
        start < end and first < end and last > start for first, last in whole["offset_mapping"]
    ]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["gpt2", "digits", "llama3"]), st.lists(st.sampled_from(ATOMS), max_size=16).map("".join), st.data()
)
def test_same_ids_and_spans_as_the_whole_text(name, text, data):
    start = data.draw(st.integers(0, len(text)))
    check(*suitable(name), text, start, data.draw(st.integers(start, len(text) + 1)))


@pytest.mark.parametrize(
    "parts",
    [
        (byte_level(add_prefix_space=True),),
        (byte_level(use_regex=False),),
        (pre_tokenizers.Metaspace(prepend_scheme="first"),),
        (by_pattern(r"\S+ ?|\s+"),),
        (by_pattern(r"(?<=xyz) a|\S+|\s"),),
        (byte_level(), normalizers.Strip()),
        (byte_level(), None, AddedToken("<end>", rstrip=True)),
        (byte_level(), None, "<end of turn>"),
    ],
)
def test_tokenizers_that_look_across_spaces_get_the_whole_text(parts):
    tokenizer = trained(*parts)
    assert word_cache_for(tokenizer.backend_tokenizer) is None
    check(tokenizer, TextEncoder(tokenizer, ()), "the a<end> the <end of turn> 1", 4, 12)


@pytest.mark.full
def test_default_models_tokenizer():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert word_cache_for(tokenizer.backend_tokenizer) is not None
    encoder = TextEncoder(tokenizer, ())
    for line in (Path(ftkit.data.__file__).parent / "sample.jsonl").read_text().splitlines():
        check(tokenizer, encoder, tokenizer.apply_chat_template(json.loads(line)["messages"], tokenize=False), 90, 170)
