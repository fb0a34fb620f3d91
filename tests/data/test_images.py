import base64
import io
import json
import os
import shutil

import numpy as np
import PIL.Image
import PIL.ImageCms
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers.models.llama4 import processing_llama4

from ftkit.cli.data import main
from ftkit.data.batching.packing import Packing, micro_batches, pack
from ftkit.data.encoding import tokenise, workers
from ftkit.data.images.files import decode, reference_in
from ftkit.data.images.image import model_inputs
from ftkit.data.images.llama4 import Llama4ImageProcessorPil
from ftkit.data.rows import BadRow
from ftkit.errors import UserError
from tests.data import tiny
from tests.data.tiny import assistant, chat, turn, user
from tests.support.pictures import asked, noise, processed, standard_rows, write_model

ONE_TILE = {"do_image_splitting": False}
PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 10, "pan_and_scan_max_num_crops": 2}
PAN_AND_SCAN |= {"pan_and_scan_min_ratio_to_activate": 2.35}
BLOCK = f"<fake_token_around_image><global-img>{'<image>' * 4}<fake_token_around_image>"
ROW = {"prompt": "What?", "completion": "one", "image": "0.png"}


@pytest.fixture
def seeing(pipeline):
    pipeline.tokenizer = write_model("idefics3", pipeline.model, weights=False).tokenizer
    standard_rows(pipeline.folder)
    return pipeline


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("family", ["idefics3", "llama4", "llava", "qwen3_vl", "qwen2_5_vl", "gemma3", "gemma4"])
def test_ids_labels_and_pixels_are_the_processors(pipeline, family):
    processor = write_model(family, pipeline.model, weights=False)
    pipeline.tokenizer, rows = processor.tokenizer, standard_rows(pipeline.folder)
    for example, row in zip(pipeline.prepare(rows).train, rows, strict=True):
        expected = processed(processor, row, pipeline.folder)
        assert (example.input_ids.tolist(), example.labels.tolist()) == (expected["input_ids"], expected["labels"])
        ids, *_ = map(expected["inputs"].pop, ("input_ids", "attention_mask"))
        others = expected["inputs"] if example.images else {}
        torch.testing.assert_close(model_inputs(example.images, ids), others, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "template", "switches"),
    [
        ("gemma3", "gemma3", {}),
        ("gemma3", "gemma3", PAN_AND_SCAN),
        ("qwen3_vl", "qwen3_vl", {"max_pixels": 256}),
        ("qwen3_5", "qwen3_5_think", {}),
        ("qwen2_5_vl", "qwen2_5_vl", {}),
        ("gemma4", "gemma4", {}),
    ],
)
def test_published_templates_and_switches_give_the_processors_ids(pipeline, family, template, switches):
    """Gemma 3's blank lines around an image make one token with the template's line break, or with each other."""
    processor = write_model(family, pipeline.model, weights=False)
    processor.chat_template = processor.tokenizer.chat_template = tiny.trl_template(template)
    pipeline.tokenizer, row = processor.tokenizer, standard_rows(pipeline.folder)[3]
    (example,) = pipeline.prepare([row], processor_kwargs=switches).train
    images = [PIL.Image.open(pipeline.folder / name) for name in ("2.png", "3.png")]
    options = {"size": {"shortest_edge": 64, "longest_edge": 256}} if "max_pixels" in switches else switches
    text = processor.apply_chat_template(row["messages"]).rstrip()
    expected = processor(text=text, images=images, add_special_tokens=False, **options)["input_ids"][0]
    assert example.input_ids.tolist()[: len(expected)] == expected
    (again,) = pipeline.prepare(
        [{"input_ids": expected, "images": ["2.png", "3.png"]}], processor_kwargs=switches
    ).train
    assert [(each.start, each.stop) for each in again.images] == [(each.start, each.stop) for each in example.images]


def test_a_processor_whose_patches_are_not_the_encoders_is_named(pipeline):
    pipeline.tokenizer = write_model("qwen3_vl", pipeline.model, weights=False).tokenizer
    with pytest.raises(UserError, match=r"has merge_size=1, and the encoder of .* takes 2"):
        pipeline.prepare([ROW], processor_kwargs={"merge_size": 1})


def test_llama4s_own_template(pipeline):
    processor = write_model("llama4", pipeline.model, weights=False)
    pipeline.tokenizer = processor.tokenizer
    processor.chat_template = pipeline.tokenizer.chat_template = processing_llama4.chat_template
    row = standard_rows(pipeline.folder)[3]
    examples = pipeline.prepare([row]).train
    assert examples[0].input_ids.tolist() == processed(processor, row, pipeline.folder)["input_ids"]
    assert pipeline.show(examples)[0].partition("⟦")[2] == "yes<|eot|>⟧"


def test_every_spelling_gives_the_same_example(seeing):
    content = (seeing.folder / "0.png").read_bytes()
    inline = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    text, answer = {"type": "text", "text": "What?"}, assistant("one")
    rows = [
        ROW,
        {"question": "<image>What?", "answer": "one", "Images": [str(seeing.folder / "0.png")]},
        {"prompt": "What?", "completion": "one", "images": '["0.png"]'},
        {"messages": [user([{"type": "image"}, text]), answer], "images": ["0.png"]},
        {"messages": [user([{"type": "image", "image": "0.png"}, text]), answer]},
        {"messages": [user([{"type": "image_url", "image_url": {"url": inline}}, text]), answer]},
        {"messages": [user("What?", images=["0.png"]), answer]},
    ]
    sets = [seeing.prepare([row]).train for row in rows]
    sets.append(seeing.prepare("prompt,completion,file\nWhat?,one,0.png", "a.csv", columns={"images": "file"}).train)
    sets.append(seeing.prepare([ROW | {"image": "..\\0.png"}], "inner/rows.jsonl").train)
    for cell in (content, {"bytes": content, "path": "elsewhere.png"}, [{"bytes": None, "path": "0.png"}]):
        pq.write_table(pa.Table.from_pylist([ROW | {"image": cell}]), seeing.folder / "rows.parquet")
        sets.append(seeing.prepare(path=str(seeing.folder / "rows.parquet")).train)
    tokens = {"input_ids": sets[0][0].input_ids.tolist(), "labels": sets[0][0].labels.tolist(), "image": "0.png"}
    sets.append(seeing.prepare([tokens]).train)
    assert len({each.fingerprint for each in sets}) == 1
    assert all(each[0].images[0].open().tobytes() == noise(0).tobytes() for each in sets)


@pytest.mark.parametrize("first", [1, 70], ids=["among the first rows", "later"])
def test_both_names_of_the_column_in_one_file(seeing, first):
    several = {"prompt": "What?", "completion": "one", "images": ["0.png"]}
    for rows in ([ROW] * first + [several], [several] * first + [ROW | {"images": []}]):
        assert seeing.prepare(rows).train.column("images").tolist() == [1] * len(rows)


def test_a_tile_size_that_does_not_fit_the_tokens_is_refused(seeing):
    with pytest.raises(UserError, match=r"writes 9 tokens for a tile.*image_seq_len=4"):
        seeing.prepare([ROW], processor_kwargs={"image_seq_len": 9})


def test_images_in_any_turn_are_never_supervised(seeing):
    row = chat("<image>", "a", "Now <image>", "b") | {"images": ["0.png", "1.png"]}
    whole = f"u:{BLOCK}</s>a:⟦ a</s>⟧u: Now {BLOCK}</s>a:⟦ b</s>⟧"
    assert seeing.shown([row], processor_kwargs=ONE_TILE) == [whole]
    assert f"⟧{BLOCK}⟦" in seeing.shown([row], processor_kwargs=ONE_TILE, train_on="all")[0]
    assert [len(each.images) for each in seeing.prepare([row], split_turns=True).train] == [1, 2]


def test_a_template_without_image_parts_and_one_that_only_the_processor_has(seeing):
    own, seeing.tokenizer.chat_template = seeing.tokenizer.chat_template, tiny.CHATML
    assert seeing.shown([ROW], processor_kwargs=ONE_TILE) == [turn(f"{BLOCK}What?", "one")]
    seeing.tokenizer.chat_template = None
    (seeing.model / "chat_template.json").write_text(json.dumps({"chat_template": own}))
    assert seeing.shown([ROW], processor_kwargs=ONE_TILE) == [f"u:{BLOCK}What?</s>a:⟦ one</s>⟧"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": "absent.png"}, "absent.png does not exist"),
        ({"image": "model"}, "model is no file"),
        ({"image": "data.jsonl"}, "data.jsonl is damaged, or none of JPEG"),
        ({"image": "cut.png"}, "cut.png cannot be decoded.*truncated"),
        ({"image": "https://example.invalid/cat.png"}, "fetches none"),
        ({"image": 7}, "must be an image's path or bytes"),
        ({"prompt": "<image> or <image>?"}, "2 places for an image.*holds 1"),
        ({"prompt": "<image>?", "image": None}, "1 places for an image.*holds 0"),
        ({"completion": "<image>"}, "1 images, and its rendering has 2"),
    ],
)
def test_a_bad_image_names_its_row(seeing, change, message):
    seeing.write(encoded(noise(0))[:600], "cut.png")
    with pytest.raises(UserError, match=f"data.jsonl:2: .*{message}"):
        seeing.prepare([ROW, ROW | change])
    assert len(seeing.prepare([ROW, ROW | change], on_error="skip").train) == 1


def test_truncation_leaves_an_image_out_whole_and_says_so(seeing, told):
    row = chat("<image>", "a", "<image>", "b") | {"images": ["0.png", "1.png"]}
    data = seeing.prepare([row], processor_kwargs=ONE_TILE, max_seq_len=20, on_overflow="truncate")
    assert seeing.show(data.train) == [f"u:{BLOCK}</s>a:⟦ a</s>⟧u:"]
    assert len(data.train[0].images) == 1
    assert "1 row cut off before an image" in told(data)
    with pytest.raises(UserError, match=r"the images do not fit in dataset\.max_seq_len=8"):
        seeing.prepare([row], max_seq_len=8, on_overflow="truncate")
    whole = seeing.prepare([row], processor_kwargs=ONE_TILE, max_seq_len=20).train
    assert (seeing.show(whole), len(whole[0].images)) == ([f"u:{BLOCK}</s>a:⟦ a</s>⟧"], 1)


def test_rows_are_held_out_by_their_question_and_its_image(seeing):
    rows = [chat("What is it?", answer) | {"image": f"{number}.png"} for number in range(2) for answer in "abc"]
    data = seeing.prepare(rows, processor_kwargs=ONE_TILE, val_fraction=0.3)
    trained, held = ({example.images[0].source for example in side} for side in (data.train, data.validation))
    assert (len(data.validation), len(held), trained & held) == (3, 1, set())


def test_the_cache_and_the_fingerprint_follow_the_files(seeing):
    rows, file = [ROW, ROW | {"image": "later.png"}], seeing.folder / "0.png"
    first = seeing.prepare(rows, on_error="skip").train
    (store,) = (each for each in (seeing.folder / "cache" / "data").iterdir() if each.is_dir())
    assert not any(file.read_bytes()[-100:] in each.read_bytes() for each in store.iterdir())  # it holds only the path
    file.write_bytes(file.read_bytes())
    assert seeing.prepare(rows, on_error="skip").train.fingerprint == first.fingerprint

    times = file.stat()
    noise(9).save(file)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert seeing.prepare(rows, on_error="skip").train.fingerprint != first.fingerprint
    with pytest.raises(UserError, match=r"data.jsonl:1: the image .*0.png changed or vanished"):
        first[0].images[0].open()
    shutil.copy(file, seeing.folder / "later.png")
    assert len(seeing.prepare(rows, on_error="skip").train) == 2


def test_text_keeps_its_fingerprint(seeing):
    row = {"input_ids": [5, 6, 7]}
    assert (
        seeing.prepare([row | {"image": None}]).train.fingerprint
        == "6b1dd8339c47b23cd811d1c35211b4653911b67fb45c4f715518823a2e69d8cd"
    )


def test_workers_read_images(seeing, monkeypatch):
    monkeypatch.setattr(tokenise, "_IMAGE_TASK_ROWS", 1)
    monkeypatch.setattr(workers, "_worker_count", lambda: 2)
    examples = seeing.prepare([ROW | {"image": f"{number % 4}.png"} for number in range(12)]).train
    assert [each.images[0].open().width for each in examples] == [20, 20, 60, 30] * 3


def test_only_equal_images_share_a_prefix(seeing):
    rows = [asked("Q", "a", "0.png"), asked("Q", "a", "1.png"), asked("Q", "b", "0.png"), asked("Q", "a")]
    examples = dict(enumerate(seeing.prepare(rows, processor_kwargs=ONE_TILE).train))
    packing = Packing(1000, share_prefixes=True)
    batch = pack(examples, packing)
    inputs, places = batch.images.inputs(range(len(batch.input_ids)))
    assert inputs["pixel_values"].shape[1] == 2
    assert sorted(places) == np.flatnonzero(batch.input_ids == examples[0].images[0].processor.placeholder).tolist()
    idle = micro_batches({0: examples[0]}, packing, rank=1, ranks=2)[0]
    assert set(idle.images.inputs(range(2))[1]) == {-1}
    assert micro_batches({3: examples[3]}, packing, rank=1, ranks=2)[0].images is None


def test_models_that_take_no_images(pipeline):
    noise(0).save(pipeline.folder / "0.png")
    with pytest.raises(UserError, match=r"data.jsonl:1: .* no vision encoder.*dataset.columns.images=''"):
        pipeline.prepare([ROW])
    assert len(pipeline.prepare([ROW], columns={"images": ""}).train) == 1
    assert len(pipeline.prepare([ROW | {"image": None}]).train) == 1
    with pytest.raises(UserError, match=r"data.jsonl:1: .* cannot train on images: it has no vision encoder"):
        pipeline.prepare([ROW], columns={"images": "image"})
    with pytest.raises(UserError, match="processor_kwargs is set"):
        pipeline.prepare([ROW], processor_kwargs=ONE_TILE)
    tiny.write_model(pipeline.model, model_type="paligemma", vocab_size=tiny.VOCABULARY, vision_config={})
    with pytest.raises(UserError, match="it is a paligemma model"):
        pipeline.prepare([ROW])
    assert pipeline.shown([ROW], columns={"images": ""}) == [turn("What?", "one")]


def test_switches_are_checked(pipeline):
    pipeline.tokenizer = write_model("llama4", pipeline.model, weights=False).tokenizer
    with pytest.raises(UserError, match="Did you mean max_patches"):
        pipeline.prepare([ROW], processor_kwargs={"max_patch": 1})
    with pytest.raises(UserError, match="tiles of 14 × 14"):
        pipeline.prepare([ROW], processor_kwargs={"size": {"height": 14, "width": 14}})
    with pytest.raises(UserError, match="processor_kwargs"):
        pipeline.prepare([ROW], processor_kwargs={"max_patches": "many"})


@pytest.mark.filterwarnings("error")
def test_a_huge_image_is_refused_before_it_is_decoded():
    with pytest.raises(BadRow, match="it has 13,000 × 13,000 pixels"):
        decode(encoded(PIL.Image.new("1", (13_000, 13_000)))[:200], "the image")


def test_photos_are_turned_upright_and_made_rgb():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    assert decode(encoded(noise(0, 30, 10), "JPEG", exif=exif), "").size == (10, 30)
    assert decode(encoded(PIL.Image.new("RGBA", (1, 1))), "").getpixel((0, 0)) == (255, 255, 255)
    assert decode(encoded(PIL.Image.new("I;16", (1, 1), 0x8000)), "").getpixel((0, 0)) == (128, 128, 128)


def test_llama4s_tiles_are_those_of_transformers_on_torchvision():
    """The values are from its `Llama4ImageProcessor`, with torchvision 0.28."""
    sizes = [(100, 50), (640, 480), (337, 1500), (4000, 3000)]
    outputs = Llama4ImageProcessorPil()(
        [PIL.Image.new("RGB", size, (10, 128, 201)) for size in sizes], return_tensors="np"
    )
    assert outputs["aspect_ratios"].tolist() == [[1, 1], [2, 2], [5, 2], [3, 4]]
    assert outputs["pixel_values"][0, :, 0, 0].tolist() == [-0.921875, 0.0078125, 0.578125]
    assert (outputs["pixel_values"][:, 1] == -1).sum() == 824292


def test_the_command_names_each_image(seeing, capsys):
    main([f"model.path={seeing.model}", f"dataset.path={seeing.write([ROW])}"])
    printed = capsys.readouterr()
    assert "1 example, 1 image" in printed.err
    assert "0.png, 34 tokens" in printed.out and "<global-img><image>×4<fake" in printed.out


def _tagged_with_swapped_primaries():
    """A profile in which the first channel is blue and the third is red."""
    profile = PIL.ImageCms.ImageCmsProfile(PIL.ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    image = PIL.Image.new("RGB", (4, 4), (255, 0, 0))
    image.info["icc_profile"] = profile.replace("sRGB".encode("utf-16-be"), "mine".encode("utf-16-be"))
    return image


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (PIL.Image.fromarray(np.full((4, 4), 128 * 257, np.uint16)), "PNG", (128, 128, 128)),
        (PIL.Image.fromarray(np.full((4, 4), 128 * 257, np.int32)), "TIFF", (128, 128, 128)),
        (PIL.Image.fromarray(np.full((4, 4), 0.2, np.float32)), "TIFF", (51, 51, 51)),
        (PIL.Image.new("LA", (4, 4), (0, 0)), "PNG", (255, 255, 255)),
        (PIL.Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "TIFF", (255, 0, 0)),
        (_tagged_with_swapped_primaries(), "PNG", (0, 0, 255)),
    ],
    ids=["16 bits", "32 bits", "floats", "transparent", "CMYK", "colour profile"],
)
def test_a_file_and_a_transforms_own_image_give_the_pixels_that_a_viewer_shows(image, kind, colour):
    image.save(saved := io.BytesIO(), kind)
    for content in (saved.getvalue(), reference_in(image, "it")):
        assert np.abs(np.asarray(decode(content, "it"), int) - colour).max() <= 1
