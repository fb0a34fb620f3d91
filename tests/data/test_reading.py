"""Files as people save them give the tokens of a clean file, or a message that names the cause."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ftkit.data.readers import columnar, excel, opened
from ftkit.data.rows import MAX_ROW_CHARACTERS
from ftkit.data.sources.files import DataFile
from ftkit.errors import UserError
from tests.data.tiny import assistant, byte_tokenizer, chat, trl_template, turn, user

CELLS = [("Café “card”?", "007"), ('Say "hi", twice; now', "NA"), ("Two\nlines", "1e5"), ("null", "1.50")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in CELLS]
EXPECTED = [turn(*cells) for cells in CELLS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=CELLS, header=("prompt", "completion"), **style):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **style).writerows([header, *rows])
    return text.getvalue()


def saved(save):
    content = io.BytesIO()
    save(content)
    return content.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def arrow(writer, rows=ROWS):
    def save(file):
        with writer(file, pa.Table.from_pylist(rows).schema) as out:
            out.write_table(pa.Table.from_pylist(rows))

    return saved(save)


def zipped(**files):
    def save(file):
        with zipfile.ZipFile(file, "w") as archive:
            for name, text in files.items():
                archive.writestr(f"{name}.csv", text)

    return saved(save)


FILES = {
    "clean.jsonl": LINES,
    "mark-crlf-blank.jsonl": "\ufeff" + LINES.replace("\n", "\r\n  \r\n"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "numbers.jsonl": LINES.replace('"1e5"', "1e5").replace('"1.50"', "1.50"),
    "lines.json": LINES,
    "lines.txt": LINES,
    "array.jsonl": json.dumps(ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "wrapped-one-line.json": json.dumps({"data": ROWS}),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "clean.csv": table(),
    "semicolons.csv": table(delimiter=";").replace("\n", "\r\n").encode("utf-8-sig"),
    "declared.csv": "sep=|\n" + table(delimiter="|"),
    "title.csv": "Support answers, March\nExported by,Ann\n\n" + table(header=(" Prompt ", "COMPLETION")) + ",\n",
    "spaced.csv": "prompt, completion\n" + "".join(f'"{q.replace(chr(34), chr(34) * 2)}", {a}\n' for q, a in CELLS),
    "joined.csv": table(CELLS[:2]) + table(CELLS[2:]),
    "clean.tsv": table(delimiter="\t"),
    "excel-unicode.txt": table(delimiter="\t").encode("utf-16"),
    "book.xlsx": saved(workbook(Notes=[["Read me"]], Data=[["Title"], [], ["Prompt", "Completion"], *CELLS]).save),
    "clean.parquet": arrow(pq.ParquetWriter),
    "file.arrow": arrow(pa.ipc.new_file),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.parquet.gz": gzip.compress(arrow(pq.ParquetWriter)),
    "a.csv.bz2": bz2.compress(table().encode()),
    "a.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "a.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "a.jsonl.lz4": pa.compress(LINES.encode(), "lz4", asbytes=True),
    "unpacked.jsonl.gz": LINES,
    "packed.jsonl": gzip.compress(LINES.encode()),
    "a.zip": zipped(a=table()),
}


@pytest.mark.parametrize("name", FILES)
def test_same_tokens_however_the_file_was_saved(pipeline, name):
    assert pipeline.shown(FILES[name], name) == EXPECTED


REFUSED = {
    "cut.jsonl": (LINES + '{"prompt": "q', ":5: the line is not valid JSON"),
    "cut-first.jsonl": ('{"prompt": "q\n' + LINES, ":1: the line is not valid JSON"),
    "python.jsonl": (LINES + repr(ROWS[0]), ":5: .*straight double quote"),
    "fence.jsonl": ("```json\n" + LINES, ":1: .*code fence"),
    "mixed.jsonl": (LINES.encode() + LINES.encode("cp1252"), ":5: .*not valid utf-8"),
    "western.jsonl": (LINES.encode("cp1252"), ":1: .*dataset.encoding=cp1252"),
    "utf16-no-mark.jsonl": (LINES.encode("utf-16-be"), ":1: .*dataset.encoding=utf-16-le or utf-16-be"),
    "late.csv.gz": (
        gzip.compress((table([("q" * 99, "a")] * 200) + "q,ę").encode("cp1250")),
        ":202: .*dataset.encoding",
    ),
    "half.jsonl": (LINES + '{"prompt": "\\ud83d", "completion": "a"}', ":5: .*half of an escaped character"),
    "deep.jsonl": (LINES + '{"x": ' + "[" * 70 + "]" * 70 + "}", ":5: .*nested more than 64"),
    "deeper.jsonl": (LINES + '{"x": ' + "[" * 100_000, ":5: .*nested more than 64"),
    "deeper.json": ("[" * 100_000, ":1: .*nested more than 64"),
    "comma.json": ('[\n{"text": "a"}\n{"text": "b"}\n]', ":3: .*a comma is missing"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-2], ":17: .*it ends too early"),
    "item.json": (json.dumps([*ROWS, {"prompt": "q"}]), r" \(row 5\): the row's completion"),
    "two-lists.json": (json.dumps({"train": ROWS, "test": ROWS}), " holds 2 lists of rows"),
    "strings.json": (json.dumps([*ROWS, "{}"]), r" \(row 5\): a row must be an object"),
    "lz4.jsonl": (FILES["a.jsonl.lz4"], " is compressed with LZ4"),
    "zip.csv": (FILES["a.zip"], " is a zip archive"),
    "zeros.parquet.gz": (gzip.compress(bytes(9999)), " does not begin as such a file does"),
    "broken.jsonl.zst": (FILES["a.jsonl.zst"][:9] + bytes(99), ", which may be damaged"),
    "empty.xlsx": ("", ": it is empty"),
    "comma.csv": (table() + "a, b,c\n", ":7: the row has more cells"),
    "quote.csv": (table() + '"open,a\nq,a\n', ":7: .*quotes do not match.*line 8"),
    "twice.csv": (table(header=("prompt", "Prompt")), ":1: two columns"),
    "headless.csv": ("Hi,there\nHow,so\n", " has the columns: Hi, there.*header"),
    "russian.csv": (table([("Привет", "мир")]).encode("cp1251"), ":2: .*dataset.encoding"),
    "old.xls": (b"\xd0\xcf\x11\xe0" + bytes(99), " is an old Excel"),
    "pointer.parquet": ("version https://git-lfs.example/spec/v1\n", " is a Git LFS pointer"),
    "cut.parquet": (arrow(pq.ParquetWriter)[:-20], " as Parquet"),
    "null.parquet": (arrow(pq.ParquetWriter, [*ROWS, {"prompt": "q"}]), r" \(row 5\)"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-20], ", which may be damaged"),
    "cut.xlsx": (FILES["book.xlsx"][:-200], ", which may be damaged"),
    "two.zip": (zipped(a=table(), b=table()), " is an archive of several"),
    "model.pkl": (b"\x80\x04" + bytes(99), ":1: this is not UTF-8 text"),
    "empty.jsonl": ("", ": it is empty"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_message_names_the_place_and_the_cause(pipeline, name):
    content, message = REFUSED[name]
    with pytest.raises(UserError, match=name + message):
        pipeline.prepare(content, name)


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.jsonl", '{"text": "a"}\n{"text": "%s"}'), ("a.json", '[\n{"text": "%s"}]'), ("a.csv", "text\n%s")],
)
def test_oversized_row_is_refused(pipeline, name, form):
    with pytest.raises(UserError, match=rf"{name}(:2| \(row 1\)): the row is longer than 8,000,000"):
        pipeline.prepare(form % ("x" * (MAX_ROW_CHARACTERS + 1)), name)


def test_a_row_of_three_byte_characters_is_refused_before_it_is_tokenised(pipeline):
    with pytest.raises(UserError, match=r"data.jsonl:1: the row's text is longer than 8 MiB"):
        pipeline.prepare([{"text": "字" * 3_000_000}])


@pytest.mark.parametrize("name", ["array.json", "a.json.xz", "a.parquet.gz", "book.xlsx"])
def test_a_file_that_is_read_whole_has_a_limit(pipeline, monkeypatch, name):
    monkeypatch.setattr(opened, "MAX_WHOLE_BYTES", 100)
    monkeypatch.setattr(excel, "MAX_PART_BYTES", 100)
    with pytest.raises(UserError, match=f"{name} .*more than .*(JSON Lines|Decompress it|CSV)"):
        pipeline.prepare(FILES[name], name)
    assert pipeline.shown(FILES["a.jsonl.gz"], "a.jsonl.gz") == EXPECTED


@pytest.mark.parametrize("column", ["notes", "prompt", "history"])
def test_a_repeated_value_in_parquet_is_measured_before_it_is_written_out(pipeline, column):
    huge = pa.DictionaryArray.from_arrays([None] + [0] * 299, ["x" * (MAX_ROW_CHARACTERS + 1)])
    huge = pa.ListArray.from_arrays([0, 0] + [300] * 299, huge) if column == "history" else huge
    rows = pa.table({"prompt": ["q"] * 300, "completion": ["a"] * 300, column: huge})
    content = saved(lambda file: pq.write_table(rows, file, store_schema=False, dictionary_pagesize_limit=1 << 30))
    before = pa.default_memory_pool().total_bytes_allocated()
    if column == "notes":
        assert len(pipeline.prepare(content, "a.parquet").train) == 300
    else:
        with pytest.raises(UserError, match=r"a.parquet \(row 2\): the row is longer"):
            pipeline.prepare(content, "a.parquet", split="[1:]")
    assert pa.default_memory_pool().total_bytes_allocated() - before < 30 * MAX_ROW_CHARACTERS


@pytest.mark.parametrize("name", ["prefixes.parquet", "unused.arrow"])
def test_other_ways_to_store_a_repeated_value_once_cost_little_memory(pipeline, monkeypatch, name):
    repeated, others = ["x" * 2_000_000] * 48, {"prompt": ["q"] * 48, "completion": ["a"] * 48}
    if name.endswith(".parquet"):
        how = {"use_dictionary": False, "column_encoding": {"prompt": "DELTA_BYTE_ARRAY"}, "data_page_size": 1 << 30}
        content = saved(lambda file: pq.write_table(pa.table(others | {"prompt": repeated}), file, **how))
    else:
        content = saved(lambda file: feather.write_feather(pa.table(others | {"notes": repeated}), file, "zstd"))
    held, before, convert = [], pa.total_allocated_bytes(), columnar._to_python
    monkeypatch.setattr(columnar, "_BATCH_BYTES", 1 << 20)
    monkeypatch.setattr(columnar, "_to_python", lambda *own: held.append(pa.total_allocated_bytes()) or convert(*own))
    with DataFile(Path(pipeline.write(content, name)), name).open(None, (), None, others) as (_, rows):
        assert sum(1 for _ in rows) == 48
    assert max(held) - before < 36_000_000


def test_a_title_that_is_passed_over_is_told(pipeline, told):
    assert "above the header in line 4" in told(pipeline.prepare(FILES["title.csv"], "a.csv"))


@pytest.mark.parametrize(("text", "encoding"), [("Dziękuję", "cp1250"), ("Привет", "cp1251"), ("Café", "utf-16-be")])
def test_no_encoding_is_guessed_and_any_can_be_named(pipeline, text, encoding):
    content = table([("q", "a"), ("r", text)]).encode(encoding)
    with pytest.raises(UserError, match=r"dataset\.encoding="):
        pipeline.prepare(content, "a.csv", on_error="skip")
    assert pipeline.shown(content, "a.csv", encoding=encoding) == [turn("q", "a"), turn("r", text)]


def test_tsv_written_without_quoting(pipeline):
    assert pipeline.shown('prompt\tcompletion\n"Hi" she said\t"a"\n', "a.tsv") == [turn('"Hi" she said', '"a"')]


def test_a_cell_that_reads_like_a_column_name_is_data(pipeline):
    rows = [("question", "answer"), ("q", "a")]
    shown = pipeline.shown(table(rows, ("a", "b")), "a.csv", columns={"prompt": "a", "completion": "b"})
    assert shown == [turn(*row) for row in rows]


def test_workbook_cells_read_as_shown_and_sheets_are_chosen(pipeline):
    cells = [(7, "000", "007"), (42, "General", "42"), (1234.5, "#,##0.00", "1,234.50"), (0.125, "0%", "13%")]
    cells += [(datetime.datetime(2024, 1, 2), "yyyy-mm-dd", "2024-01-02"), (True, "General", "TRUE")]
    header = ["prompt", "completion"]
    book = workbook(One=[header, *(["q", value] for value, _, _ in cells)], Two=[header, ["r", "b"]])
    for row, (_, number_format, _) in enumerate(cells, 2):
        book["One"].cell(row, 2).number_format = number_format
    assert pipeline.shown(saved(book.save), "a.xlsx", name="One") == [turn("q", text) for _, _, text in cells]
    with pytest.raises(UserError, match=r"sheets One, Two. Choose one with dataset.name"):
        pipeline.prepare(saved(book.save), "a.xlsx")


def test_differing_nested_keys_gain_no_null_fields(pipeline):
    pipeline.tokenizer = byte_tokenizer(trl_template("qwen2_5"))
    calls = [
        {"type": "function", "function": {"name": "f", "arguments": own}} for own in ({"city": "Oslo"}, {"days": 2})
    ]
    rows = [{"messages": [user("q"), assistant("", tool_calls=[call])]} for call in calls] + [chat("q", "a")]
    expected = [pipeline.tokenizer.apply_chat_template(row["messages"])["input_ids"] for row in rows]
    marked = "\ufeff" + "\n".join(map(json.dumps, rows))
    for content, name in ((marked, "a.jsonl"), (arrow(pq.ParquetWriter, rows), "a.parquet")):
        assert [example.input_ids.tolist() for example in pipeline.prepare(content, name).train] == expected


def test_class_labels_in_parquet_become_their_names(pipeline):
    features = {"info": {"features": {"label": {"names": ["no", "yes"], "_type": "ClassLabel"}}}}
    rows = pa.table({"text": ["q"], "label": [1]}, metadata={"huggingface": json.dumps(features)})
    content = saved(lambda file: pq.write_table(rows, file))
    assert pipeline.shown(content, "a.parquet", columns={"prompt": "text", "completion": "label"}) == [turn("q", "yes")]


CELL = st.text(st.sampled_from(list('ab"\\,;\t\n []{}é€😀')), max_size=8).map("x{}".format)


@settings(max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_any_text_survives_tables_and_arrays(pipeline, cells, separator):
    expected = [turn(*row) for row in cells]
    assert pipeline.shown(table(cells, delimiter=separator), "a.csv") == expected
    assert (
        pipeline.shown(json.dumps([{"prompt": q, "completion": a} for q, a in cells], indent=1), "a.json") == expected
    )
