"""Turns a data set into a token file for the trainer, with a model's own tokenizer.

A text file is one document. JSON, CSV and Parquet files have records: {"text": ...}, another
document; {"prompt": ..., "response": ...}; or a conversation, as {"messages": [...]} or in
ShareGPT's or Alpaca's form. Of the last two kinds, only the answers are trained on. Any file may
be compressed. The output is Megatron's: NAME.bin and NAME.idx, and for examples NAME.mask.
"""

import argparse
import array
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tokenising.encoder import Encoder, load_tokenizer
from tokenising.files import records_of
from tokenising.records import METADATA, BadInputError, Document, Record
from tokenising.writer import TokenWriter


class Conversion:
    def __init__(self, encoder: Encoder, writer: TokenWriter, max_tokens: int | None) -> None:
        self.encoder = encoder
        self.writer = writer
        self.max_tokens = max_tokens
        self.ends = array.array("q", [0])
        self.has_documents: bool | None = None
        self.sample = ""
        self.targets = self.cut = self.dropped = 0

    def add(self, record: Record) -> None:
        if self.has_documents not in (None, isinstance(record, Document)):
            raise BadInputError(f"{record.place} mixes documents with examples")
        self.has_documents = isinstance(record, Document)
        if isinstance(record, Document):
            for part in self.encoder.document(record):
                self.sample = self.sample or self.encoder.show(part[:99], [True] * len(part[:99]))
                self.writer.add([part])
        else:
            self.add_example(*self.encoder.example(record))
        if len(self.writer.lengths) > self.ends[-1]:
            self.ends.append(len(self.writer.lengths))

    def add_example(self, whole: list[int], marks: list[bool]) -> None:
        tokens, targets = whole[: self.max_tokens], marks[: self.max_tokens]
        if not any(targets[1:]):
            self.dropped += 1
            return
        self.cut += len(tokens) < len(whole)
        self.targets += sum(targets[1:])
        self.sample = self.sample or self.encoder.show(tokens, targets)
        self.writer.add([tokens], targets)

    def summary(self) -> str:
        total = f"{sum(self.writer.lengths)} tokens in {len(self.ends) - 1}"
        if self.has_documents:
            return f"{total} documents"
        return (
            f"{total} examples, with {self.targets} targets, for"
            f" --seq_len={max(self.writer.lengths) - 1} or more; {self.cut} cut short, and"
            f" {self.dropped} left out as no token of an answer remained"
        )


def with_progress(records: Iterator[Record], path: Path) -> Iterator[Record]:
    from tqdm import tqdm  # It comes with transformers.

    pause = 0.1 if sys.stderr.isatty() else 30
    with tqdm(records, path.name, unit=" records", mininterval=pause) as shown:
        yield from shown


def convert(options: argparse.Namespace, encoder: Encoder, draft: Path) -> tuple[str, str]:
    """Writes draft.bin and its companions. Returns a summary, and the first sample."""
    inputs: list[Path] = options.inputs
    ignored = METADATA.union(name.lower() for name in options.ignore)
    with (
        draft.with_suffix(".bin").open("wb") as tokens,
        draft.with_suffix(".mask").open("wb") as mask,
    ):
        writer = TokenWriter(tokens, mask, len(encoder.tokenizer))
        conversion = Conversion(encoder, writer, options.max_tokens)
        for path in inputs:
            records = records_of(path, str(path), ignored, draft.parent)
            try:
                for record in with_progress(records, path):
                    conversion.add(record)
            except UnicodeError as error:
                raise BadInputError(f"{path} is not text in UTF-8: {error}") from None
    if not writer.lengths:
        raise BadInputError("there is nothing to train on in " + ", ".join(map(str, inputs)))
    draft.with_suffix(".idx").write_bytes(writer.index(conversion.ends))
    if conversion.has_documents:
        draft.with_suffix(".mask").unlink()
    return conversion.summary(), conversion.sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="+", type=Path, help="text, JSON, CSV or Parquet files")
    parser.add_argument("--model", required=True, help="a Hugging Face folder or name")
    parser.add_argument("--output", required=True, type=Path, help="NAME.bin")
    parser.add_argument("--chat", action="store_true", help="put prompts in the chat template")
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
            summary, sample = convert(options, encoder, draft)
            if output.exists():
                for path in Path(folder).iterdir():
                    shutil.copymode(output, path)
            output.with_suffix(".mask").unlink(missing_ok=True)
            for path in Path(folder).iterdir():
                path.replace(output.with_suffix(path.suffix))
    except ModuleNotFoundError as error:
        sys.exit(f"tokenise: these files need the Python package {error.name}")
    except (BadInputError, OSError) as error:
        sys.exit(f"tokenise: {error}")
    if sample:
        text = f"The first sample, with its targets in [[ ]]:\n{sample}\n"
        print(text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
    print(f"{output}: {summary}")


if __name__ == "__main__":
    main()
