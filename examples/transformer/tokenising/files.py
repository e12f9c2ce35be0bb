"""From a file of any kind to its records."""

import csv
import io
import json
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from tokenising.records import BadInputError, Document, Record, parse_record

JSON_LINES = {".jsonl", ".ndjson", ".json"}
TABLES = {".csv", ".tsv", ".parquet"}
COMPRESSED = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zip": "zip"}
COMPRESSED |= {".tar": "tar", ".tgz": "tar"}
# A longer text is tokenised in parts of about this many characters.
PART_CHARACTERS = 1 << 20
MAX_LINE_CHARACTERS = 1 << 26

# Where each stands, for messages, and its fields.
Rows = Iterator[tuple[str, object]]


def open_text(path: Path) -> TextIO:
    """Drops a byte-order mark, and reads CRLF as LF."""
    raw = path.open("rb")
    return io.TextIOWrapper(raw, encoding=json.detect_encoding(raw.peek(4)))


def parts_of(path: Path) -> Iterator[str]:
    """Cuts only between a line's end and a word, where tokenizers cut too."""
    with open_text(path) as file:
        held = ""
        while more := file.read(PART_CHARACTERS):
            if "\0" in more:
                raise UnicodeError("it has a NUL, as binary files do")
            held += more
            cut = held.rfind("\n", 1, -1)
            while cut > 0 and (held[cut - 1].isspace() or held[cut + 1].isspace()):
                cut = held.rfind("\n", 1, cut)
            if len(more) == PART_CHARACTERS and (cut > 0 or len(held) > MAX_LINE_CHARACTERS):
                cut = cut + 1 if cut > 0 else len(held)
                yield held[:cut]
                held = held[cut:]
        yield held


def parse_json(place: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{place} is not JSON: {error}") from None


def lines_of(path: Path, name: str) -> Rows:
    with open_text(path) as file:
        lines = iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), "")
        for number, line in enumerate(lines, 1):
            place = f"{name}, line {number},"
            if len(line) > MAX_LINE_CHARACTERS:
                raise BadInputError(f"{place} has over {MAX_LINE_CHARACTERS} characters")
            # Files that were joined have a mark at each seam.
            if text := line.lstrip("\ufeff").strip():
                yield place, parse_json(place, text)


def items_of(path: Path, name: str) -> Rows:
    """A file is one list of records, or else has one on each line."""
    with open_text(path) as file:
        is_list = file.read(1 << 12).lstrip().startswith("[")
    if not is_list:
        yield from lines_of(path, name)
        return
    with open_text(path) as file:
        for number, item in enumerate(parse_json(name, file.read()), 1):
            yield f"{name}, item {number},", item


def csv_options(path: Path) -> dict[str, Any]:
    """Every cell is text, even "007" or "NA"."""
    from datasets import Features, Value

    with open_text(path) as file:
        header = next((line for line in file if line.strip()), "")
        encoding = file.encoding
    # Spreadsheets use semicolons where numbers have commas.
    separator = max(",;\t", key=header.count)
    cells = next(csv.reader([header], delimiter=separator))
    names = [cell.strip().lower() for cell in cells]
    if len(set(names)) < len(names):
        raise ValueError("two of its columns have one name")
    # An index that pandas wrote has none.
    names = [name or f"column_{number}_id" for number, name in enumerate(names)]
    return {
        "features": Features(dict.fromkeys(names, Value("string"))),
        "names": names,
        "header": 0,
        "sep": separator,
        "encoding": encoding,
        "na_filter": False,
        "index_col": False,
        "skipinitialspace": cells[-1].startswith(" "),
    }


def without_filling(value: Any) -> Any:
    """A table gives every object each field that any in its place has."""
    if isinstance(value, dict):
        return {key: without_filling(item) for key, item in value.items() if item is not None}
    return list(map(without_filling, value)) if isinstance(value, list) else value


def rows_of(path: Path, name: str, suffix: str, scratch: Path) -> Rows:
    from datasets import Dataset
    from pandas.errors import ParserWarning  # It comes with datasets.

    # The library would take some names for patterns or addresses.
    link = scratch / f"table{suffix}"
    link.symlink_to(path.absolute())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", ParserWarning)  # Of cells that would be dropped.
            read = Dataset.from_parquet if suffix == ".parquet" else Dataset.from_csv
            options = {} if suffix == ".parquet" else csv_options(path)
            table = read(str(link), streaming=True, cache_dir=str(scratch), **options)
            for number, row in enumerate(table, 1):
                if any(row.values()):
                    yield f"{name}, row {number},", without_filling(row)
    except UnicodeError:
        raise
    except (ValueError, TypeError, IndexError, ParserWarning, csv.Error) as error:
        raise BadInputError(f"{name} cannot be read as a table: {error}") from None


def unpack(path: Path, name: str, scratch: Path) -> list[Path]:
    from datasets.utils.extract import Extractor

    target = scratch / path.stem
    try:
        Extractor.extract(path, target, COMPRESSED[path.suffix.lower()])
    except Exception as error:  # Each format has errors of its own.
        raise BadInputError(f"{name} cannot be unpacked: {error}") from None
    if not target.is_dir():
        return [target]
    return sorted(each for each in target.rglob("[!.]*") if each.is_file())


def records_of(path: Path, name: str, ignored: frozenset[str], scratch: Path) -> Iterator[Record]:
    """`name` is for messages. `scratch` is a folder with room for the file, unpacked."""
    suffix = path.suffix.lower()
    with tempfile.TemporaryDirectory(dir=scratch) as own:
        if suffix in COMPRESSED:
            for inner in unpack(path, name, Path(own)):
                yield from records_of(inner, f"{inner.name} in {name}", ignored, scratch)
            return
        if suffix in TABLES:
            rows = rows_of(path, name, suffix, Path(own))
        elif suffix in JSON_LINES:
            rows = items_of(path, name)
        else:
            yield Document(name, parts_of(path))
            return
        for place, fields in rows:
            yield parse_record(place, fields, ignored)
