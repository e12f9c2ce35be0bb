"""From records to tokens."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from tokenising.chat import Chat, Span
from tokenising.records import BadInputError, Conversation, Document, Example

SHOWN_CHARACTERS = 2000

# Tokens, and whether each is a target.
Sample = tuple[list[int], list[bool]]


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


def shared_length(first: list[int], second: list[int]) -> int:
    pairs = zip(first, second, strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))


class Encoder:
    def __init__(self, tokenizer: Any, chat: bool) -> None:
        self.tokenizer = tokenizer
        self.chat = chat
        self.end: list[int] = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        # Whatever the tokenizer puts before a text, such as Llama's <s>.
        marked, plain = tokenizer.encode("a"), self.plain("a")
        self.start: list[int] = marked[: marked.index(plain[0])]
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, added)) or "(?!)")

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

    def marked(self, text: str, spans: list[Span]) -> Sample:
        """A token that reaches into a span is a target."""
        texts = [text, *(text[:bound] for span in spans for bound in span)]
        tokens, *starts = self.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        targets = [False] * len(tokens)
        for before, through in zip(starts[::2], starts[1::2], strict=True):
            whole = shared_length(through, tokens)
            end = min(whole + (whole < len(through)), len(tokens))
            for place in range(shared_length(before, tokens), end):
                targets[place] = True
        return tokens, targets

    def conversation(self, conversation: Conversation) -> Sample:
        if not self.tokenizer.chat_template:
            raise BadInputError(
                f"{conversation.place} needs a tokenizer that has a chat template. Give that of"
                " an instruction-tuned model as --model"
            )
        if not any(turn["role"] == "assistant" for turn in conversation.turns):
            return [], []
        chat = Chat(self.tokenizer, self.special, conversation)
        return self.marked(chat.text, chat.spans())

    def example(self, example: Example | Conversation) -> Sample:
        if isinstance(example, Conversation):
            return self.conversation(example)
        if self.chat:
            said = {"system": example.system, "user": example.prompt, "assistant": example.response}
            turns = [{"role": role, "content": content} for role, content in said.items()]
            return self.conversation(Conversation(example.place, turns[not example.system :]))
        prompt = example.whole_prompt()
        whole = prompt + example.response
        tokens, targets = self.marked(whole, [(len(prompt), len(whole))])
        marks = [False] * len(self.start) + targets + [True] * len(self.end)
        return self.start + tokens + self.end, marks

    def show(self, tokens: list[int], targets: list[bool]) -> str:
        text = ""
        for is_target, run in itertools.groupby(zip(tokens, targets, strict=True), lambda t: t[1]):
            part = self.tokenizer.decode([token for token, _ in run])
            text += f"[[{part}]]" if is_target else part
        # A terminal would obey control characters.
        shown = (c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
        return "".join(itertools.islice(shown, SHOWN_CHARACTERS))
