"""Finds what the assistant says in the text that a chat template makes."""

import contextlib
import os
import re
from typing import Any

from tokenising.records import BadInputError, Conversation, Fields

# Stands in for a turn's content. Its first and last characters are for private use.
MARKER = "\ue000turn\ue001"
GENERATION_MARK = re.compile(r"\{%-?\s*generation\s*-?%\}")

Span = tuple[int, int]


class Chat:
    """A conversation, as the tokenizer's template writes it."""

    def __init__(
        self, tokenizer: Any, special: re.Pattern[str], conversation: Conversation
    ) -> None:
        self.tokenizer = tokenizer
        self.special = special
        self.place = conversation.place
        self.tools = conversation.tools
        self.turns = self.with_system_kept(conversation.turns)
        self.text = self.render(self.turns)
        for index, turn in enumerate(self.turns):
            if turn["content"].strip() not in self.text and MARKER not in self.marked(index):
                raise BadInputError(
                    f'{self.place} has a turn of "{turn["role"]}", which the chat template drops'
                )
        self.require_tools_shown()

    def require_tools_shown(self) -> None:
        if self.tools and self.render(self.turns, with_tools=False) == self.text:
            raise BadInputError(f'{self.place} has "tools", which the chat template drops')
        for index, turn in enumerate(self.turns):
            if not turn.get("tool_calls"):
                continue
            bare = {name: turn[name] for name in turn if name != "tool_calls"}
            if self.render([*self.turns[:index], bare, *self.turns[index + 1 :]]) == self.text:
                raise BadInputError(f'{self.place} has "tool_calls", which the chat template drops')

    def render(self, turns: list[Fields], with_tools: bool = True, **options: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                turns, tools=self.tools if with_tools else None, tokenize=False, **options
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise BadInputError(f"{self.place} does not suit the chat template: {error}") from None

    def with_system_kept(self, turns: list[Fields]) -> list[Fields]:
        """If the template refuses or drops a system turn, its text goes into the user's."""
        if [turn["role"] for turn in turns[:2]] != ["system", "user"]:
            return turns
        system, user, *rest = turns
        with contextlib.suppress(BadInputError):
            if MARKER in self.render([{**system, "content": MARKER}, *turns[1:]]):
                return turns
        both = filter(None, [system["content"], user["content"]])
        return [{**user, "content": "\n\n".join(both)}, *rest]

    def marked(self, index: int, with_rest: bool = True) -> str:
        turn = {**self.turns[index], "content": MARKER}
        turn.pop("tool_calls", None)
        return self.render([*self.turns[:index], turn, *self.turns[index + 1 :] * with_rest])

    def spans(self) -> list[Span]:
        """Each answer's characters, from the generation prompt through the token that ends it."""
        from transformers.utils.chat_template_utils import render_jinja_template

        template = self.tokenizer.get_chat_template(tools=self.tools)
        if GENERATION_MARK.search(template) and all(map(is_weighted, self.turns)):
            # The tokenizer's own mask ends on the first of a character's tokens.
            options = {"chat_template": template, **self.tokenizer.special_tokens_map}
            return render_jinja_template(
                [self.turns], self.tools, return_assistant_tokens_mask=True, **options
            )[1][0]
        return [
            self.span(index)
            for index, turn in enumerate(self.turns)
            if turn["role"] == "assistant" and is_weighted(turn)
        ]

    def span(self, index: int) -> Span:
        prompt = self.render(self.turns[:index], add_generation_prompt=True) if index else None
        follows_prompt = prompt is not None and self.text.startswith(prompt)
        # Many templates write a turn differently once others follow, so it is found in the whole.
        before, found, after = self.marked(index).partition(MARKER)
        fits = len(before) + len(after) <= len(self.text)
        if found and fits and self.text.startswith(before) and self.text.endswith(after):
            ending = self.marked(index, with_rest=False).partition(MARKER)[2]
            if token := self.special.search(ending):
                ending = ending[: token.end()]
            ending = os.path.commonprefix([ending, after])
            start = min(len(prompt or ""), len(before)) if follows_prompt else len(before)
            return start, len(self.text) - len(after) + len(ending)
        # Such as one with reasoning or a tool call, which change what surrounds the content.
        so_far = self.render(self.turns[: index + 1]).rstrip()
        if not follows_prompt or not self.text.startswith(so_far):
            raise BadInputError(
                f"{self.place} has turn {index + 1} where the chat template does not show its"
                " bounds. Put {% generation %} marks in the template"
            )
        return len(prompt or ""), len(so_far)


def is_weighted(turn: Fields) -> bool:
    """OpenAI's format leaves a turn out of the loss by a weight of 0."""
    return turn.get("weight") != 0
