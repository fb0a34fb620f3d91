"""Files as people save them give the tokens of a clean file, or a message that names the cause."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ftkit.data.readers import json_rows
from ftkit.data.rows import MAX_ROW_CHARACTERS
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
    "utf16-no-mark.jsonl": LINES.encode("utf-16-be"),
    "western.jsonl": LINES.encode("cp1252"),
    "numbers.jsonl": LINES.replace('"1e5"', "1e5").replace('"1.50"', "1.50"),
    "lines.json": LINES,
    "lines.txt": LINES,
    "array.jsonl": json.dumps(ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "wrapped-one-line.json": json.dumps({"data": ROWS}),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "clean.csv": table(),
    "semicolons.csv": table(delimiter=";").replace("\n", "\r\n").encode("cp1252"),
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
    "mixed.jsonl": (LINES.encode() + LINES.encode("cp1252"), ":5: .*not valid in the file's encoding"),
    "half.jsonl": (LINES + '{"prompt": "\\ud83d", "completion": "a"}', ":5: .*half of an escaped character"),
    "deep.jsonl": (LINES + '{"x": ' + "[" * 70 + "]" * 70 + "}", ":5: .*nested more than 64"),
    "deeper.jsonl": (LINES + '{"x": ' + "[" * 100_000, ":5: .*nested more than 64"),
    "deeper.json": ("[" * 100_000, ":1: .*nested more than 64"),
    "comma.json": ('[\n{"text": "a"}\n{"text": "b"}\n]', ":3: a comma is missing"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-2], ":17: the file ends before"),
    "item.json": (json.dumps([*ROWS, {"prompt": "q"}]), r":1 \(item 5\): the row's completion"),
    "two-lists.json": (json.dumps({"train": ROWS, "test": ROWS}), ":1: another list"),
    "comma.csv": (table() + "a, b,c\n", ":7: the row has more cells"),
    "quote.csv": (table() + '"open,a\nq,a\n', ":7: .*quotes do not match.*line 8"),
    "twice.csv": (table(header=("prompt", "Prompt")), ":1: two columns"),
    "headless.csv": ("Hi,there\nHow,so\n", " has the columns: Hi, there.*header"),
    "russian.csv": (table([("Привет", "мир")]).encode("cp1251"), " is not UTF-8.*dataset.encoding"),
    "old.xls": (b"\xd0\xcf\x11\xe0" + bytes(99), " is an old Excel"),
    "pointer.parquet": ("version https://git-lfs.example/spec/v1\n", " is a Git LFS pointer"),
    "cut.parquet": (arrow(pq.ParquetWriter)[:-20], " as Parquet"),
    "null.parquet": (arrow(pq.ParquetWriter, [*ROWS, {"prompt": "q"}]), r" \(row 5\): the row's completion"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-20], ", which may be damaged"),
    "cut.xlsx": (FILES["book.xlsx"][:-200], ", which may be damaged"),
    "two.zip": (zipped(a=table(), b=table()), " is an archive of several"),
    "model.pkl": (b"\x80\x04" + bytes(99), " is not text"),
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
    with pytest.raises(UserError, match=f"{name}:2: the row is longer than 8,000,000"):
        pipeline.prepare(form % ("x" * (MAX_ROW_CHARACTERS + 1)), name)


def test_guesses_are_told_and_an_encoding_can_be_named(pipeline, told):
    assert "read as Windows-1252" in told(pipeline.prepare(FILES["western.jsonl"]))
    assert "above the header in line 4" in told(pipeline.prepare(FILES["title.csv"], "a.csv"))
    assert pipeline.shown(REFUSED["russian.csv"][0], "a.csv", encoding="cp1251") == [turn("Привет", "мир")]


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
def test_any_text_survives_tables_and_arrays_read_in_small_blocks(pipeline, monkeypatch, cells, separator):
    monkeypatch.setattr(json_rows, "_BLOCK", 7)
    expected = [turn(*row) for row in cells]
    assert pipeline.shown(table(cells, delimiter=separator), "a.csv") == expected
    assert (
        pipeline.shown(json.dumps([{"prompt": q, "completion": a} for q, a in cells], indent=1), "a.json") == expected
    )
