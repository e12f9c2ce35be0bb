"""What a line or a row of a data set means."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from typing import Any

# Fields that describe a record, and are no part of its text. So do those that end in "_id".
METADATA = frozenset({"id", "url", "source", "date", "timestamp", "language", "category"})
ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model", "function_call"], "assistant"),
    "tool": "tool",
    "observation": "tool",
}

Fields = dict[str, Any]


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


@dataclasses.dataclass(frozen=True)
class Conversation:
    place: str
    turns: list[Fields]
    tools: list[Fields] | None = None


Record = Document | Example | Conversation


def texts_in(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
    elif isinstance(value, str) and value:
        yield value


def without_nulls(value: Any) -> Any:
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value


class Reader:
    """Takes a record's fields one by one, so that none is left out by accident."""

    def __init__(self, place: str, fields: Fields) -> None:
        self.place = place
        self.left = without_nulls(fields)

    def refuse(self, fault: str) -> BadInputError:
        return BadInputError(f"{self.place} {fault}")

    def text(self, name: str, default: str | None = None) -> str:
        value = self.left.pop(name, default)
        if not isinstance(value, str):
            raise self.refuse(f'needs a string "{name}"')
        return value

    def items(self, name: str) -> list[Any]:
        value = self.left.pop(name, None) or []
        # In a table's cell, a list is JSON.
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = json.loads(value)
        if not isinstance(value, list):
            raise self.refuse(f'needs a list in "{name}"')
        return value

    def turn(self, given: Any) -> Fields:
        turn = without_nulls(given) if isinstance(given, dict) else {}
        role = turn.pop("role" if "role" in turn else "from", None)
        content = turn.pop("content" if "content" in turn else "value", None)
        if not isinstance(role, str) or role.strip().lower() not in ROLES:
            known = ", ".join(ROLES)
            raise self.refuse(f"has a turn whose role is {json.dumps(role)}, and none of {known}")
        if isinstance(content, list):
            parts = [part.get("text") if isinstance(part, dict) else None for part in content]
            content = "".join(map(str, parts)) if all(isinstance(p, str) for p in parts) else parts
        if content is None and turn.get("tool_calls"):
            content = ""
        if not isinstance(content, str):
            raise self.refuse(f'has a turn of "{role}" whose content is not text')
        return {**turn, "role": ROLES[role.strip().lower()], "content": content}

    def conversation(self, given: list[Any]) -> Conversation:
        turns = list(map(self.turn, given))
        system = self.text("system", "")
        if system and [turn["content"] for turn in turns[:1]] != [system]:
            turns.insert(0, {"role": "system", "content": system})
        return Conversation(self.place, turns, self.items("tools") or None)

    def alpaca(self) -> Conversation:
        parts = [self.text("instruction"), self.text("input", "")]
        last = ["\n\n".join(filter(None, parts)), self.text("output")]
        # The original has a copy of all that, in a template of its own.
        if last[1] in str(self.left.get("text", "")):
            self.left.pop("text", None)
        turns = []
        for pair in [*self.items("history"), last]:
            if not isinstance(pair, list) or len(pair) != 2:
                raise self.refuse('needs pairs of texts in "history"')
            turns += [{"from": "human", "value": pair[0]}, {"from": "gpt", "value": pair[1]}]
        return self.conversation(turns)

    def record(self) -> Record:
        for name in ["messages", "conversations"]:
            if name in self.left:
                return self.conversation(self.items(name))
        if "instruction" in self.left:
            return self.alpaca()
        if "prompt" in self.left:
            response = "completion" if "completion" in self.left else "response"
            if isinstance(self.left["prompt"], list):
                return self.conversation(self.items("prompt") + self.items(response))
            return Example(
                self.place, self.text("prompt"), self.text(response), self.text("system", "")
            )
        if "text" not in self.left:
            raise self.refuse(
                'needs a string "text", or "messages", "conversations", "instruction" or "prompt"'
            )
        return Document(self.place, [self.text("text")])


def parse_record(place: str, fields: object, ignored: frozenset[str]) -> Record:
    given = fields if isinstance(fields, dict) else {}
    reader = Reader(place, {name: given[name] for name in given if name.lower() not in ignored})
    try:
        "".join(texts_in(reader.left)).encode()
        record = reader.record()
    except UnicodeEncodeError:
        raise reader.refuse("has half of a surrogate pair") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise reader.refuse(f"has a field that is not JSON: {error}") from None
    # Some data sets repeat the first turn in a field of its own.
    said = {t["content"] for t in record.turns} if isinstance(record, Conversation) else set()
    for name, value in reader.left.items():
        if not name.endswith("_id") and set(texts_in(value)) - said:
            raise reader.refuse(
                f"has text in {json.dumps(name)}, which would be left out. Move it to a field that"
                " is read, or name it with --ignore"
            )
    return record
