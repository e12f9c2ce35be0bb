"""Turns text or JSON Lines into a token file for the trainer, with a model's own tokenizer.

A text file is one document. A line of a .jsonl file is {"text": ...}, another document, or
{"system": ..., "prompt": ..., "response": ...}, an example of which only the response is trained
on, and whose system text is optional. The output is in Megatron's format: NAME.bin and
NAME.idx, and for examples NAME.mask.
"""

import argparse
import array
import contextlib
import dataclasses
import io
import json
import os
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

JSON_LINES = {".jsonl", ".ndjson", ".json"}
# Fields that describe a record, and are no part of its text.
METADATA = frozenset({"id", "url", "source", "date", "timestamp", "language"})
# A longer text is tokenised in parts of about this many characters.
PART_CHARACTERS = 1 << 20
MAX_LINE_CHARACTERS = 1 << 26
# Megatron's codes, and its limit for 16 bits.
UINT16, INT32, UINT16_VOCABULARY = 8, 4, 65500


class BadInputError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Document:
    place: str
    parts: Iterable[str]


@dataclasses.dataclass(frozen=True)
class Example:
    place: str
    prompt: str
    response: str
    system: str

    def whole_prompt(self) -> str:
        return f"{self.system}\n\n{self.prompt}" if self.system else self.prompt


def open_text(path: Path) -> TextIO:
    """Drops a byte-order mark, and reads CRLF as LF."""
    raw = path.open("rb")
    return io.TextIOWrapper(raw, encoding=json.detect_encoding(raw.peek(4)))


def parts_of(path: Path) -> Iterator[str]:
    """Cuts only between a line's end and a word, where tokenizers cut too."""
    with open_text(path) as file:
        held = ""
        while more := file.read(PART_CHARACTERS):
            held += more
            cut = held.rfind("\n", 1, -1)
            while cut > 0 and (held[cut - 1].isspace() or held[cut + 1].isspace()):
                cut = held.rfind("\n", 1, cut)
            if len(more) == PART_CHARACTERS and (cut > 0 or len(held) > MAX_LINE_CHARACTERS):
                cut = cut + 1 if cut > 0 else len(held)
                yield held[:cut]
                held = held[cut:]
        yield held


def has_text(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value != ""


def parse_line(place: str, line: str, ignored: frozenset[str]) -> Document | Example:
    if len(line) > MAX_LINE_CHARACTERS:
        raise BadInputError(f"{place} has over {MAX_LINE_CHARACTERS} characters")
    try:
        record = json.loads(line)
        fields = record if isinstance(record, dict) else {}
        with_text = [name for name in fields if name not in ignored and has_text(fields[name])]
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{place} is not JSON: {error}") from None
    is_example = "prompt" in fields
    response = "response" if "response" in fields else "completion"
    roles = ["prompt", response, "system"] if is_example else ["text"]
    fields["system"] = fields["system"] if "system" in with_text else ""
    texts = [fields.get(role) for role in roles]
    strings = [text for text in texts if isinstance(text, str)]
    if strings != texts:
        raise BadInputError(f'{place} needs a string "text", or strings "prompt" and "response"')
    if unknown := [name for name in with_text if name not in roles]:
        raise BadInputError(
            f"{place} has text in {json.dumps(unknown[0])}, which would be left out. Move it to"
            f" {' or '.join(map(json.dumps, roles))}, or name the field with --ignore"
        )
    try:
        "".join(strings).encode()
    except UnicodeEncodeError:
        raise BadInputError(f"{place} has half of a surrogate pair") from None
    return Example(place, *strings) if is_example else Document(place, strings)


def records_of(path: Path, ignored: frozenset[str]) -> Iterator[Document | Example]:
    if path.suffix.lower() not in JSON_LINES:
        yield Document(str(path), parts_of(path))
        return
    with open_text(path) as file:
        lines = iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), "")
        for number, line in enumerate(lines, 1):
            # Files that were joined have a mark at each seam.
            if text := line.lstrip("\ufeff").strip():
                yield parse_line(f"{path}, line {number},", text, ignored)


class Encoder:
    def __init__(self, tokenizer: Any, chat: bool) -> None:
        self.tokenizer = tokenizer
        self.chat = chat
        self.end: list[int] = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        # Whatever the tokenizer puts before a text, such as Llama's <s>.
        marked, plain = tokenizer.encode("a"), self.plain("a")
        self.start: list[int] = marked[: marked.index(plain[0])]
        if chat and not tokenizer.chat_template:
            raise BadInputError("--chat needs a tokenizer that has a chat template")

    def plain(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def document(self, document: Document) -> Iterator[list[int]]:
        """Yields nothing for one that is empty."""
        start = self.start
        is_empty = True
        for part in filter(None, document.parts):
            yield start + self.plain(part)
            start, is_empty = [], False
        if not is_empty:
            yield self.end

    def turns(self, example: Example) -> list[dict[str, str]]:
        """If the template refuses or drops a system turn, its text goes into the user's."""
        from jinja2 import TemplateError  # It comes with transformers.

        turns = [
            {"role": "system", "content": example.system},
            {"role": "user", "content": example.prompt},
        ]
        with contextlib.suppress(TemplateError):
            render = self.tokenizer.apply_chat_template
            if example.system and example.system.strip() in render(turns, tokenize=False):
                return turns
        return [{"role": "user", "content": example.whole_prompt()}]

    def example(self, example: Example) -> tuple[list[int], int]:
        """Returns its tokens, and how many of them are the prompt's."""
        start, end = self.start, self.end
        prompt = example.whole_prompt()
        whole = prompt + example.response
        if self.chat:
            turns = self.turns(example)
            render = self.tokenizer.apply_chat_template
            prompt = render(turns, tokenize=False, add_generation_prompt=True)
            turns.append({"role": "assistant", "content": example.response})
            whole = render(turns, tokenize=False)
            start, end = [], []
        # A token that spans the seam belongs to the response.
        tokens = self.plain(whole)
        pairs = list(zip(self.plain(prompt), tokens, strict=False))
        shared = next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))
        return start + tokens + end, len(start) + shared


class TokenWriter:
    def __init__(self, tokens: BinaryIO, mask: BinaryIO, vocabulary: int) -> None:
        self.tokens = tokens
        self.mask = mask
        self.dtype, self.typecode = (
            (UINT16, "H") if vocabulary < UINT16_VOCABULARY else (INT32, "i")
        )
        self.lengths = array.array("i")

    def add(self, parts: Iterable[list[int]], prompt_length: int | None = None) -> None:
        """A sequence's length has 31 bits, so each part of a document is one."""
        for part in filter(None, parts):
            self.tokens.write(array.array(self.typecode, part).tobytes())
            self.lengths.append(len(part))
            if prompt_length is not None:
                self.mask.write(bytes(prompt_length) + b"\1" * (len(part) - prompt_length))

    def index(self, document_ends: "array.array[int]") -> bytes:
        offsets = array.array("q")
        offset = 0
        for length in self.lengths:
            offsets.append(offset)
            offset += length * array.array(self.typecode).itemsize
        counts = struct.pack("<QBQQ", 1, self.dtype, len(self.lengths), len(document_ends))
        arrays = (self.lengths, offsets, document_ends)
        return b"MMIDIDX\0\0" + counts + b"".join(each.tobytes() for each in arrays)


def convert(options: argparse.Namespace, encoder: Encoder, draft: Path) -> str:
    """Writes draft.bin and its companions, and returns a summary."""
    inputs: list[Path] = options.inputs
    ends = array.array("q", [0])
    kind: type | None = None
    cut = dropped = 0
    with (
        draft.with_suffix(".bin").open("wb") as tokens,
        draft.with_suffix(".mask").open("wb") as mask,
    ):
        writer = TokenWriter(tokens, mask, len(encoder.tokenizer))
        for path in inputs:
            try:
                for record in records_of(path, METADATA.union(options.ignore)):
                    kind = kind or type(record)
                    if kind is not type(record):
                        raise BadInputError(f"{record.place} mixes documents with examples")
                    if isinstance(record, Document):
                        writer.add(encoder.document(record))
                    else:
                        whole, prompt_length = encoder.example(record)
                        kept = whole[: options.max_tokens]
                        if len(kept) <= max(prompt_length, 1):
                            dropped += 1
                            continue
                        cut += len(kept) < len(whole)
                        writer.add([kept], prompt_length)
                    if len(writer.lengths) > ends[-1]:
                        ends.append(len(writer.lengths))
            except UnicodeError as error:
                raise BadInputError(f"{path} is not text in UTF-8: {error}") from None
    if not writer.lengths:
        raise BadInputError("there is nothing to train on in " + ", ".join(map(str, inputs)))
    draft.with_suffix(".idx").write_bytes(writer.index(ends))
    total = f"{sum(writer.lengths)} tokens in {len(ends) - 1}"
    if kind is Document:
        draft.with_suffix(".mask").unlink()
        return f"{total} documents"
    return (
        f"{total} examples, for --seq_len={max(writer.lengths) - 1} or more; "
        f"{cut} cut short, and {dropped} left out as no token of the response remained"
    )


def load_tokenizer(name: str) -> Any:
    from transformers import (
        AutoTokenizer,  # It takes seconds, so not before the arguments are good.
    )

    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise BadInputError(f"cannot load a tokenizer from '{name}': {error}") from None
    if not tokenizer.encode("a", add_special_tokens=False):
        raise BadInputError(f"'{name}' has no tokenizer files")
    return tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="+", type=Path, help="text or .jsonl files")
    parser.add_argument("--model", required=True, help="a Hugging Face folder or name")
    parser.add_argument("--output", required=True, type=Path, help="NAME.bin")
    parser.add_argument("--chat", action="store_true", help="put examples in the chat template")
    parser.add_argument("--max_tokens", type=int, help="cut longer examples")
    parser.add_argument("--ignore", action="append", default=[], help="a field to leave out")
    options = parser.parse_args()
    if options.output.suffix != ".bin":
        parser.error("--output must end in .bin")
    if options.max_tokens is not None and options.max_tokens < 2:
        parser.error("--max_tokens must be at least 2")
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))  # Where `bazel run` was called.
    output: Path = options.output
    try:
        for path in options.inputs:
            path.open("rb").close()
            if output.exists() and path.samefile(output):
                raise BadInputError(f"{path} is both an input and the output")
        encoder = Encoder(load_tokenizer(options.model), options.chat)
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=".") as folder:
            draft = Path(folder, "draft")
            summary = convert(options, encoder, draft)
            if output.exists():
                for path in Path(folder).iterdir():
                    shutil.copymode(output, path)
            output.with_suffix(".mask").unlink(missing_ok=True)
            for path in Path(folder).iterdir():
                path.replace(output.with_suffix(path.suffix))
    except (BadInputError, OSError) as error:
        sys.exit(f"tokenise: {error}")
    print(f"{output}: {summary}")


if __name__ == "__main__":
    main()
