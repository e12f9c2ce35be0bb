"""Conversations in each form and kind of file, through templates like those that are published."""

import bz2
import csv
import gzip
import itertools
import json
import lzma
import os
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pandas
import pytest
from trainer_job import column, train
from transformers import AutoTokenizer

pytest_plugins = ["tokeniser"]

SAID = [("system", "Be"), ("user", "Hi"), ("assistant", "Yo"), ("user", "Yo"), ("assistant", "é")]
MESSAGES = [{"role": role, "content": content} for role, content in SAID]
EXPECTED = "<s>s:Be</s><s>u:Hi</s><s>a:[Yo</s>]<s>u:Yo</s><s>a:[é</s>]"
EACH = "{% for m in messages %}"


@pytest.fixture
def marked(base, tokenise):
    """Tokenises, and returns the text with its targets in brackets."""

    def run(*arguments, template=None):
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.chat_template = template or tokenizer.chat_template
        tokenizer.save_pretrained("own")
        tokens = tokenise("--model=own", *arguments)
        pairs = zip(tokens, np.fromfile("out.mask", bool), strict=True)
        runs = itertools.groupby(pairs, lambda pair: pair[1])
        return "".join(
            ("[{}]" if is_target else "{}").format(tokenizer.decode([token for token, _ in run]))
            for is_target, run in runs
        )

    return run


def write(record):
    Path("a.jsonl").write_text(json.dumps(record))
    return "a.jsonl"


@pytest.mark.parametrize(
    "record",
    [
        {"messages": MESSAGES, "prompt": "Hi", "prompt_id": "f00", "score": 3},
        {
            "messages": [
                {**m, "content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES
            ]
        },
        {"prompt": MESSAGES[:4], "completion": MESSAGES[4:]},
        {
            "system": "Be",
            "conversations": [
                {"from": {"user": "human", "assistant": "gpt"}[role], "value": value}
                for role, value in SAID[1:]
            ],
        },
        {
            "system": "Be",
            "history": [["Hi", "Yo"]],
            "instruction": "Yo",
            "input": "",
            "output": "é",
        },
    ],
)
def test_each_form(marked, record, capsys):
    assert marked(write(record)) == EXPECTED
    printed = capsys.readouterr()
    assert EXPECTED.replace("[", "[[").replace("]", "]]") in printed.out
    assert "a.jsonl: 1 records" in printed.err


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        pytest.param(
            EACH + "<s>{{ m.role[0] }}\n{{ m.content }}</s>{{ '\n' }}{% endfor %}"
            "{{ '<s>a\n' if add_generation_prompt else '</s>' }}",
            "<s>s\nBe</s>\n<s>u\nHi</s>\n<s>a\n[Yo</s>]\n<s>u\nYo</s>\n<s>a\n[é</s>]\n</s>",
            id="a line between turns, and an end to the text",
        ),
        pytest.param(
            EACH + "{{ m.role[0] }}:{{ '<think/>' if loop.last and m.role == 'assistant' }}"
            "{{ m.content }}</s>{% endfor %}{{ 'a:' if add_generation_prompt }}",
            "s:Be</s>u:Hi</s>a:[Yo</s>]u:Yo</s>a:[<think/>é</s>]",
            id="the last turn thinks",
        ),
        pytest.param(
            "{% for m in messages[1:] %}{% if m.role == 'user' %}("
            "{{ messages[0].content + '|' if loop.revindex <= 2 }}{{ m.content }})"
            "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}",
            "(Hi)[Yo</s>](Be|Yo)[é</s>]",
            id="the system text moves to the last question",
        ),
        pytest.param(
            EACH + "{{ raise_exception('no') if m.role == 'system' }}"
            "{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}",
            "u:Be\n\nHi;a:[Yo;]u:Yo;a:[é;]",
            id="no system turn and no special token",
        ),
        pytest.param(
            EACH + "{% if m.role == 'assistant' %}{% generation %}a:{{ m.content }}"
            "{% endgeneration %}{% else %}{{ m.content }}{% endif %}</s>{% endfor %}",
            "Be</s>Hi</s>[a:Yo]</s>Yo</s>[a:é]</s>",
            id="generation marks",
        ),
    ],
)
def test_only_what_the_assistant_says_is_a_target(marked, template, expected):
    assert marked(write({"messages": MESSAGES}), template=template) == expected


def test_tool_calls_and_weights(marked):
    template = (
        EACH + "{{ m.role[0] }}:{% if m.tool_calls %}{{ m.tool_calls[0].name }}()<s>"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}{{ 'a:' if add_generation_prompt }}"
    )
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    turns = [MESSAGES[1], call, {"role": "tool", "content": "7"}, {**MESSAGES[2], "weight": 0}]
    assert (
        marked(write({"messages": turns}), template=template) == "u:Hi</s>a:[f()<s>]t:7</s>a:Yo</s>"
    )


def test_each_kind_of_file(marked):
    rows = [
        {"instruction": 'a, "b"\nc', "input": "NA", "output": "007"},
        {"instruction": "2020-01-01", "input": "", "output": "é"},
    ]
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    Path("list.json").write_text(json.dumps(rows, indent=1))
    for suffix, packer in [("gz", gzip), ("bz2", bz2), ("xz", lzma)]:
        Path(f"a.jsonl.{suffix}").write_bytes(packer.compress(lines))
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("data/a.jsonl", lines)
    with tarfile.open("a.tar.gz", "w:gz") as archive:
        archive.add("list.json")
    table = pandas.DataFrame(rows)
    table.to_parquet("part [1].parquet")
    table.to_csv("indexed.csv.zst")
    table.to_csv("excel.CSV", sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    table.to_csv("wide.tsv", sep="\t", index=False, encoding="utf-16", quoting=csv.QUOTE_ALL)
    Path("typed.csv").write_text(
        'Instruction, Input, Output\n"a, ""b""\nc", NA, 007\n,,\n2020-01-01, , é\n\n'
    )
    expected = '<s>u:a, "b"\nc\n\nNA</s><s>a:[007</s>]<s>u:2020-01-01</s><s>a:[é</s>]'
    for name in os.listdir():
        assert marked(name) == expected, name
    pandas.DataFrame({"messages": [MESSAGES]}).to_parquet("chat.parquet")
    pandas.DataFrame({"messages": [json.dumps(MESSAGES)]}).to_csv("chat.csv", index=False)
    assert marked("chat.parquet", "chat.csv") == EXPECTED * 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"messages": [{"role": "bot", "content": "a"}]}', 'role is "bot"'),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"image": "a"}]}]}', "not text"),
        ("a.jsonl", '{"messages": "a"}', 'line 1, needs a list in "messages"'),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "nothing to train on"),
        ("a.json", '[{"instruction": "a", "output": "b", "context": "c"}]', 'text in "context"'),
        ("a.json", '[{"instruction": "a"}]', 'a.json, item 1, needs a string "output"'),
        ("a.csv", "instruction,output\na,b,c\n", "a.csv cannot be read as a table"),
        ("a.csv", "instruction,output\na,b\nc,d,e\n", "a.csv cannot be read as a table"),
        ("a.parquet", "PAR1", "a.parquet cannot be read as a table"),
        ("a.jsonl.gz", "plain", "a.jsonl.gz cannot be unpacked"),
    ],
)
def test_what_is_wrong_is_named(tokenise, name, content, message):
    Path(name).write_text(content)
    with pytest.raises(SystemExit, match=message):
        tokenise(name)
    assert os.listdir() == [name]


def test_a_template_that_drops_or_refuses_a_turn_is_named(marked):
    record = write({"messages": [MESSAGES[1], {"role": "tool", "content": "7"}, MESSAGES[2]]})
    with pytest.raises(SystemExit, match='"tool", which the chat template drops'):
        marked(record, template=EACH + "{{ m.content if m.role != 'tool' }}{% endfor %}")
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    with pytest.raises(SystemExit, match='"tool_calls", which the chat template drops'):
        marked(write({"messages": [MESSAGES[1], call]}))
    with pytest.raises(SystemExit, match="line 1, does not suit the chat template: never"):
        marked(record, template="{{ raise_exception('never') }}")


def test_two_commands_lead_to_an_adapter(base, tmp_path, tokenise):
    tokenise(write({"messages": MESSAGES[1:]}))
    metrics, _ = train(
        tmp_path, 2, f"--model={base}", "--data=out.bin", "--lora_rank=2", "--output=run"
    )
    assert column(metrics, "tokens") == [np.fromfile("out.mask", bool).sum()]
    assert Path("run/final/adapter/adapter_config.json").exists()
