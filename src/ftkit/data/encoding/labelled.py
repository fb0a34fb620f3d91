"""Encoding a classifier's rows: a text or a pair of texts, tokenised as `transformers.pipeline` will, and a label.

The labels' numbers are known only once every row has been read, so a store keeps each label as its row gave it, as JSON
in `RowValues.reference`. The token types stand in the place of token labels. `data/labelled.py` reads both.
"""

import json
import re
from typing import Any

import numpy as np
import xxhash

from ftkit.data import remarks
from ftkit.data.encoding.encode import Encoded, Encoder, Task
from ftkit.data.encoding.text_encoder import check_text
from ftkit.data.example import Example
from ftkit.data.formats.normalise import read_tokens
from ftkit.data.formats.values import as_structure, as_text, is_missing, with_plain_names
from ftkit.data.row_values import RowValues
from ftkit.data.rows import BadRow, LeftOut, excerpt, place
from ftkit.data.store import BlockBuilder, Manifest
from ftkit.errors import MissingTokenizer, UserError

_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+(?:\.\d*)?""")
_ITEMS = rf"\s*(?:(?:{_ITEM.pattern})(?:\s*,\s*|\s+|(?=[\]}})])))*"
_COLLECTION = re.compile(rf"""\[{_ITEMS}\]|\{{{_ITEMS}\}}|\((?=['")]){_ITEMS}\)|[01](?:[,;| ] ?[01]){{2,}}""")


class LabelledEncoder(Encoder):
    """Turns each row into one example."""

    def encode(self, task: Task) -> Encoded:
        """Encode a block of rows, and tally those that are left out or truncated."""
        if self.tokenizer is None and task.layout.family != "tokens":
            raise MissingTokenizer(
                f"{task.file_name} holds texts, and model.path has no tokenizer files. Add them, or give input_ids."
            )
        block, found = BlockBuilder(0), Manifest(rows=len(task.rows))
        for row in task.rows:
            where, noted = place(task.file_name, row.line, row.item), set[str]()
            try:
                if (columns := self.columns(row)) is None:
                    raise LeftOut(remarks.FILTERED)
                plain = with_plain_names(self.source.without_ignored(columns))
                parts = {part: plain.get(name) for part, name in task.layout.columns.items()}
                label = self._label(parts["label"], task.layout.columns["label"])
                texts = [as_text(parts[part], part) for part in ("text", "text_pair") if part in parts]
                example = self._tokenised(texts, noted, where) if texts else self._given(parts, noted, where)
                self._check_vocabulary(Example(example.input_ids, example.input_ids), given=not texts)
            except LeftOut as reason:
                found.tally.add(reason.remark, where)
                continue
            except BadRow as fault:
                if self.source.on_error == "error":
                    raise UserError(f"{where}: {fault} dataset.on_error=skip leaves such rows out.") from None
                found.tally.add(remarks.SKIPPED, f"{where}: {fault}")
                continue
            values = RowValues(reference=json.dumps(label))
            if self.source.keeps_rows:
                values = RowValues(columns, text="\n".join(texts) or None, reference=values.reference)
            text = xxhash.xxh3_64_intdigest(example.input_ids.tobytes())
            block.add([example], text, task.file_index, row.line, row.item, values.to_bytes())
            for remark in noted:
                found.tally.add(remark, where)
        return Encoded(block.finish(), found)

    def _label(self, value: Any, column: str) -> str | list[str]:
        """Return a cell's label as text, or its list of labels."""
        if isinstance(value, str) and _COLLECTION.fullmatch(value := value.strip()):
            # Also a set, a tuple, bare flags, or NumPy's ['a' 'b'], which Python would read as ['ab'].
            value = f"[{', '.join(_ITEM.findall(value))}]"
        if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
            try:
                value = as_structure(value, column)
            except BadRow:
                return str(value)  # a name in brackets
        if isinstance(value, list):
            names = [as_text(each, f"each of its {column}").strip() for each in value]
            if not all(names):
                raise BadRow(f"its {column} holds an empty label: {excerpt(value)}.")
            return names
        if not is_missing(value):
            return as_text(value, f"its {column}")
        if self.source.labels_may_be_empty:
            return []
        raise BadRow(
            f"the row's {column} is empty or missing. If that means none of several labels, set "
            "classifier.problem_type=multi_label."
        )

    def _tokenised(self, texts: list[str], noted: set[str], where: str) -> Example:
        """Return the ids and the token types of a text or a pair. Of a pair that is too long, the longer is cut."""
        for text in texts:
            check_text(text)
        if not "".join(texts).strip():
            raise LeftOut(remarks.BLANK)
        encoded, limit = self.tokenizer(*texts, verbose=False), self.source.max_seq_len
        if len(encoded["input_ids"]) > limit:
            self._apply_on_overflow(len(encoded["input_ids"]), noted, where)
            if limit < self.tokenizer.num_special_tokens_to_add(len(texts) > 1) + len(texts):
                raise UserError(f"dataset.max_seq_len={limit} leaves no room between the special tokens. Raise it.")
            encoded = self.tokenizer(*texts, truncation=True, max_length=limit)
        if not len(ids := np.array(encoded["input_ids"], np.int64)):
            raise LeftOut(remarks.BLANK)
        return Example(ids, np.array(encoded.get("token_type_ids", np.zeros_like(ids))))

    def _given(self, parts: dict[str, Any], noted: set[str], where: str) -> Example:
        """Return a row's own ids and token types, without its padding."""
        tokens = {part: parts[part] for part in ("input_ids", "attention_mask") if part in parts}
        has_types = not is_missing(parts.get("token_type_ids"))
        read = read_tokens(tokens | ({"labels": parts["token_type_ids"]} if has_types else {}))
        ids, types = read.input_ids, read.labels if has_types else np.zeros_like(read.input_ids)
        if not np.isin(types, (0, 1)).all():
            raise BadRow("token_type_ids must be 0 or 1.")
        if len(ids) <= (limit := self.source.max_seq_len):
            return Example(ids, types)
        self._apply_on_overflow(len(ids), noted, where)
        kept = [*range(limit - 1), -1 if int(ids[-1]) in self.special_ids else limit - 1]  # such as [SEP]
        return Example(ids[kept], types[kept])

    def _apply_on_overflow(self, length: int, noted: set[str], where: str) -> None:
        """Refuse or drop a row that is too long, or else note that it is truncated."""
        if self.source.on_overflow == "error":
            raise UserError(
                f"{where}: the example has {length:,} tokens, and dataset.max_seq_len is {self.source.max_seq_len:,}. "
                "Raise it, or set dataset.on_overflow to truncate or drop."
            )
        if self.source.on_overflow == "drop":
            raise LeftOut(remarks.DROPPED)
        noted.add(remarks.TEXT_CUT)
