"""Reads rows from JSON Lines, JSON, CSV or Parquet files, as people save them."""

import csv
import hashlib
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from arl_envs.errors import SetupError
from arl_envs.resources import require_extra
from arl_envs.splits import TEST_SHARE

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_Records = Iterator[tuple[str, Iterable[tuple[str, Any]]]]  # a place, and its (column, value) pairs
_SPACE = re.compile(r"\s*")
_TOTAL = re.compile(
    r"(?i)((grand |sub-?)?tota(l|ls|le|al)|overall|gesamt\w*|итого|всего)( [^\s?.]+){0,2}"
    r"|sum|summe|average|[合総总][計计]"
)
_DECIMAL_COMMA = re.compile(r"[-+−]?(\d+|\d{1,3}([. ]\d{3})+),\d+([eE][-+]?\d+| ?%)?")
_ACCOUNTING = re.compile(r"\(\d+(\.\d+)?\)|[\d.,]+-")
_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True, slots=True)
class Row:
    place: str  # the file and line, for messages
    cells: dict[str, Any]  # by lower-case column name, without the empty cells
    delimiter: str | None = None  # of a CSV file

    def error(self, cause: str) -> SetupError:
        return SetupError(f"{self.place}: {cause}")

    def text(self, column: str, default: str | None = None) -> str:
        """A cell as text, whether or not the format stored it as a number."""
        value = self.cells.get(column, default)
        if value is None:
            raise self.error(f"{column} is missing or empty. The row has {', '.join(self.cells)}.")
        if type(value) is float:
            return format(Decimal(repr(value)).normalize(), "f")
        if type(value) not in (str, int, Decimal):
            raise self.error(f"{column} is {value!r:.60}, but must be text or a number.")
        return str(value)

    def refuse_ambiguous_number(self, column: str) -> None:
        """A spreadsheet may write 2.5 as 2,5 and -7 as (7), which mean something else in mathematics."""
        value = unicodedata.normalize("NFKC", self.text(column, "")).strip()
        if self.delimiter and _ACCOUNTING.fullmatch(value):
            raise self.error(f"{column} is {value}, which may be a negative number. Write it with a minus sign first.")
        is_thousands = self.delimiter != ";" and _THOUSANDS.fullmatch(value)
        if self.delimiter and _DECIMAL_COMMA.fullmatch(value) and not is_thousands:
            raise self.error(
                f"{column} is {value}, which may be one number or a list. Write a number with a decimal point and no "
                "other marks, as in 1234.5, and a list with a space after each comma."
            )

    def items(self, column: str) -> list[Any]:
        """A cell as a list, which a CSV file holds as JSON text. An empty cell is an empty list."""
        value = self.cells.get(column, [])
        try:
            items = json.loads(value) if isinstance(value, str) else value
        except json.JSONDecodeError:
            items = None
        if not isinstance(items, list):
            raise self.error(f'{column} is {value!r:.60}, but must be a JSON list, such as ["a", "b"].')
        return items


def read_table(path: Path) -> list[Row]:
    """The rows that are not blank. There is at least one."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise SetupError(f"{path} is in an unknown format. Save it as one of: {', '.join(SUFFIXES)}.")
    delimiter = None
    try:
        if suffix in (".csv", ".tsv"):
            text = _text(path)
            delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
            records = _csv(path, text, delimiter)
        else:
            records = _parquet(path) if suffix == ".parquet" else _json(path)
        rows = [row for place, pairs in records if (row := _row(f"{path}, {place}", pairs, delimiter)).cells]
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror or error}.") from None
    if not rows:
        raise SetupError(f"{path} has no rows.")
    if delimiter:
        _refuse_a_total(rows[-1])
    return rows


def tables_in(folder: Path) -> dict[str, Path]:
    """A folder's table files, by lower-case name without the suffix."""
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        is_table = path.suffix.lower() in SUFFIXES and not path.name.startswith(".")
        if is_table and (first := found.setdefault(path.stem.lower(), path)) != path:
            raise SetupError(f"{folder} has both {first.name} and {path.name}. Keep one of them.")
    return found


def held_out(keys: Iterable[str], path: Path) -> set[str]:
    """The fifth of one file's tasks that is kept for testing. It is never empty, and ignores the rows' order."""
    ranked = sorted(set(keys), key=lambda key: hashlib.sha256(key.encode(errors="replace")).digest())
    if len(ranked) < 2:
        raise SetupError(f"{path} has one task, but training and testing need one each. Add another.")
    return set(ranked[: max(1, len(ranked) // TEST_SHARE)])


def _row(place: str, pairs: Iterable[tuple[str, Any]], delimiter: str | None) -> Row:
    row = Row(place, {}, delimiter)
    for column, value in pairs:
        if value is None or value != value or (isinstance(value, str) and not value.strip()):  # pandas writes NaN
            continue
        if (name := column.strip().lower()) in row.cells:
            raise row.error(f"two columns are named {name}. Rename one.")
        row.cells[name] = value
    return row


def _refuse_a_total(row: Row) -> None:
    label = next((value for value in row.cells.values() if not value.isdecimal()), "")
    if _TOTAL.fullmatch(unicodedata.normalize("NFKC", label).strip(" :")):
        raise row.error(f"it starts with {label!r}, so it looks like a spreadsheet's total. Remove the row.")


def _text(path: Path) -> str:
    data = path.read_bytes()
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None


def _json(path: Path) -> _Records:
    """Objects one after another, or in one list. People give both forms either suffix."""
    text, decoder = _text(path), json.JSONDecoder()

    def skip(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    position, line, counted = skip(0), 1, 0
    try:
        if listed := text.startswith("[", position):
            json.loads(text)  # checks the commas and brackets, so that the walk below only has to find the lines
            position = skip(position + 1)
        while position < len(text) and not (listed and text[position] == "]"):
            line, counted = line + text.count("\n", counted, position), position
            record, end = decoder.raw_decode(text, position)
            if not isinstance(record, dict):
                raise SetupError(f"{path}, line {line}: a row must be a JSON object, but this is {record!r:.60}.")
            yield f"line {line}", record.items()
            position = skip(end)
            if listed and text[position] == ",":
                position = skip(position + 1)
    except json.JSONDecodeError as error:
        # An object that is left open is noticed only on the next line.
        where = f"line {error.lineno}" if listed else f"line {line}"
        raise SetupError(f"{path}, {where}: the JSON is not valid. {error}.") from None


def _csv(path: Path, text: str, delimiter: str) -> _Records:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            if not header:
                header = cells if "".join(cells).strip() else []
            elif "".join(cells[len(header) :]).strip():
                raise SetupError(
                    f"{path}, line {line}: the row has {len(cells)} cells, but the header has {len(header)}. "
                    f"The column names must come first, and a cell that holds {delimiter!r} needs double quotes."
                )
            else:
                yield f"line {line}", [pair for pair in zip(header, cells, strict=False) if pair[0].strip()]
            line = reader.line_num + 1
    except csv.Error as error:
        raise SetupError(f"{path}, line {line}: the CSV is not valid ({error}). Check its double quotes.") from None


def _parquet(path: Path) -> _Records:
    require_extra("math", "pyarrow")
    import pyarrow.parquet

    try:
        records = pyarrow.parquet.ParquetFile(path).read().to_pylist()
    except pyarrow.ArrowException as error:
        raise SetupError(f"{path} is not a valid Parquet file: {error}") from None
    return ((f"row {number}", record.items()) for number, record in enumerate(records, 1))
