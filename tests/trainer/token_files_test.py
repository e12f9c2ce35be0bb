"""Token files as other programs and tokenise.py write them."""

import functools
import gzip
import json
import os
import struct

import numpy as np
import pytest
import torch
from trainer_job import SMALL_MODEL, column, run_ranks, train, write_text
from transformers import AutoModelForCausalLM, AutoTokenizer

pytest_plugins = ["tokeniser"]


def write_llmc(path, tokens, magic=20240520, version=1, dtype=np.uint16):
    header = np.zeros(256, np.int32)
    header[:3] = magic, version, len(tokens)
    path.write_bytes(header.tobytes() + np.array(tokens, dtype).tobytes())


def write_megatron(path, tokens, code=8, dtype=np.uint16):
    np.array(tokens, dtype).tofile(path)
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 2, 3)
    index += struct.pack("<2i2q3q", 7, len(tokens) - 7, 0, 7 * dtype().itemsize, 0, 1, 2)
    path.with_suffix(".idx").write_bytes(index)


def test_every_format_trains_as_the_same_text_does(tmp_path):
    tokens = list(write_text(tmp_path / "text", 100))
    np.array(tokens, np.uint16).tofile(tmp_path / "nanogpt.bin")
    write_llmc(tmp_path / "llmc.bin", tokens)
    write_llmc(tmp_path / "llama3.bin", tokens, 20240801, 7, np.uint32)
    write_megatron(tmp_path / "wide.bin", tokens, 4, np.int32)
    (tmp_path / "folder").mkdir()
    write_megatron(tmp_path / "folder/megatron.bin", tokens)
    np.save(tmp_path / "flat.npy", np.array(tokens, np.uint16))
    np.save(tmp_path / "rows.npy", np.array(tokens).reshape(10, 10))
    np.array(tokens, np.uint32).tofile(tmp_path / "raw.npy")
    expected, _ = train(tmp_path, 2, "--data=text", "--batch_size=1")
    bins = ["nanogpt.bin", "llmc.bin", "llama3.bin", "wide.bin", "wide.idx", "folder"]
    for data in [*bins, "flat.npy", "rows.npy", "raw.npy --token_bits=32"]:
        metrics, _ = train(tmp_path, 2, *f"--data={data}".split(), "--batch_size=1")
        assert column(metrics, "loss") == column(expected, "loss"), data


def test_every_rank_names_a_bad_token_file(tmp_path):
    write_llmc(tmp_path / "short.bin", range(50))
    os.truncate(tmp_path / "short.bin", 1100)
    write_llmc(tmp_path / "version.bin", range(50), version=2)
    write_llmc(tmp_path / "large.bin", [1, 2, 256, 3])
    (tmp_path / "odd.bin").write_bytes(b"abc")
    write_megatron(tmp_path / "negative.bin", [-1] * 9, 4, np.int32)
    write_megatron(tmp_path / "float.bin", range(9), 7, np.float32)
    write_megatron(tmp_path / "cut.bin", range(9))
    os.truncate(tmp_path / "cut.bin", 16)
    write_megatron(tmp_path / "index.bin", range(9))
    os.truncate(tmp_path / "index.idx", 60)
    for name, message in [
        ("short", "short.bin' is truncated"),
        ("version", "version.bin' has llm.c's header with version 2"),
        ("large", "large.bin' has token 256 at byte 1028, beyond the model's vocabulary of 256"),
        ("odd", "odd.bin' has no header and an odd size"),
        ("negative", "negative.bin' has token -1"),
        ("float", "float.idx' has dtype 7"),
        ("cut", "cut.bin' is truncated"),
        ("index", "index.idx' has 60 bytes"),
    ]:
        for rank in run_ranks(tmp_path, [[f"--data={name}.bin"]] * 2):
            assert rank.status == 1
            assert message in rank.stderr


def test_what_would_be_misread_is_refused(tmp_path):
    text = write_text(tmp_path / "text", 100)
    (tmp_path / "large.json").write_text(json.dumps({**SMALL_MODEL, "vocab_size": 128256}))
    np.arange(257, dtype=np.uint32).tofile(tmp_path / "wide.bin")
    np.save(tmp_path / "float.npy", np.ones(9))
    np.save(tmp_path / "columns.npy", np.ones((3, 4), int).T)
    np.save(tmp_path / "cut.npy", np.ones(9, int))
    os.truncate(tmp_path / "cut.npy", 160)
    (tmp_path / "zipped").write_bytes(gzip.compress(text))
    for name in ["a.GZ", "a.parquet", "a.jsonl"]:
        (tmp_path / name).write_bytes(text)
    for flags, message in [
        ("--data=wide.bin --model=large.json", "16 bits cannot hold"),
        ("--data=wide.bin", "every second token is 0: give --token_bits"),
        ("--data=float.npy", "no NumPy array of little-endian integers"),
        ("--data=columns.npy", "stored by columns"),
        ("--data=cut.npy", "does not fit the 9 tokens"),
        ("--data=zipped", "tokenise"),
        ("--data=a.GZ", "tokenise"),
        ("--data=a.parquet", "tokenise"),
        ("--data=text --val_data=a.jsonl", "tokenise"),
    ]:
        (rank,) = run_ranks(tmp_path, [flags.split()])
        assert (rank.status, message in rank.stderr) == (1, True), rank.stderr
    metrics, _ = train(tmp_path, 1, "--data=wide.bin", "--model=large.json", "--token_bits=32")
    assert sum(column(metrics, "tokens")) == 256


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_documents(base, tmp_path, tokenise, monkeypatch, encoding, newline):
    monkeypatch.setattr("tokenising.files.PART_CHARACTERS", 16)
    text = "shard é\n\n gather join\njoin \u2028 reduce\n" * 9
    (tmp_path / "mon été.txt").write_text(text, encoding, newline=newline)
    lines = ['{"text": "join\u2028é", "id": 1}', "", " ", '{"text": ""}', '{"text": "shard"}']
    (tmp_path / "more.jsonl").write_text("\n".join(lines), encoding, newline=newline)
    encode = AutoTokenizer.from_pretrained(base).encode
    expected = [token for each in [text, "join\u2028é", "shard"] for token in [*encode(each), 1]]
    assert tokenise("mon été.txt", "more.jsonl") == expected
    metrics, _ = train(tmp_path, 1, f"--model={base}", "--data=out.bin")
    assert sum(column(metrics, "tokens")) == len(expected) - 1
    (rank,) = run_ranks(tmp_path, [[f"--model={base}", "--data=mon été.txt"]])
    assert rank.status == 1
    assert "convert them with //examples/transformer:tokenise" in rank.stderr

    (tmp_path / "out.bin").chmod(0o600)
    tokenise("more.jsonl")
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("out.*")} == {0o600}


@pytest.mark.parametrize("chat", [False, True])
def test_only_responses_are_trained_on(base, tmp_path, tokenise, chat):
    pairs = [("shard gather", " reduce"), ("join\n", "shard é shard"), ("", "gather")]
    lines = [json.dumps({"prompt": prompt, "response": response}) for prompt, response in pairs]
    (tmp_path / "pairs.jsonl").write_text("\n".join(lines))
    tokenise("pairs.jsonl", *["--chat"] * chat)
    flags = [f"--model={base}", "--data=out.bin", "--val_data=out.bin"]
    metrics, _ = train(tmp_path, 2, *flags, "--lr=0", "--output=out")

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out/final")
    model = AutoModelForCausalLM.from_pretrained(base)
    total = count = 0
    for prompt, response in pairs:
        before = tokenizer.encode(f"u:{prompt}</s><s>a:" if chat else prompt)
        after = tokenizer.encode(response + "</s>", add_special_tokens=False)
        labels = torch.tensor([[-100] * len(before) + after])
        total += model(torch.tensor([before + after]), labels=labels).loss.item() * len(after)
        count += len(after)
    assert column(metrics, "tokens") == [count]
    assert column(metrics, "loss") + column(metrics, "val_loss") == pytest.approx(
        [total / count] * 2, rel=1e-5
    )

    (rank,) = run_ranks(tmp_path, [[*flags, "--seq_len=3"]])
    assert "--max_tokens=4" in rank.stderr
    if not chat:
        tokenise("pairs.jsonl", "--max_tokens=4")
        train(tmp_path, 1, *flags, "--seq_len=3")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n\n{"text": ', "bad.jsonl, line 3, is not JSON"),
        (b"[" * 100_000, "bad.jsonl is not JSON"),
        (b'{"body": "a"}', 'line 1, needs a string "text"'),
        (b'{"prompt": "a", "response": 1}', "line 1, needs"),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b'{"text": "a"}\n{"prompt": "a", "response": "b"}', "line 2, mixes"),
        (b'{"text": "\xe9"}', "bad.jsonl is not text in UTF-8"),
        (b"\n", "nothing to train on"),
        (b'{"prompt": "a", "response": "b", "context": "c"}', 'has text in "context"'),
        (b'{"text": "a", "history": [["b"]]}', 'has text in "history"'),
    ],
    ids=range(10),
)
def test_bad_lines_leave_the_old_output(tmp_path, tokenise, content, message):
    (tmp_path / "out.bin").write_text("old")
    (tmp_path / "bad.jsonl").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        tokenise("bad.jsonl")
    assert sorted(os.listdir()) == ["bad.jsonl", "out.bin"]
    assert (tmp_path / "out.bin").read_text() == "old"


@pytest.mark.parametrize(
    ("flags", "template", "expected"),
    [
        ([], None, "<s>join\n\nHi Yo</s>"),
        (["--chat"], None, "<s>s:join</s><s>u:Hi</s><s>a: Yo</s>"),
        (
            ["--chat"],
            "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}",
            "join\n\nHi Yo",
        ),
        (
            ["--chat"],
            "{% for m in messages %}"
            "{{ raise_exception('no') if m.role == 'system' else m.content }}{% endfor %}",
            "join\n\nHi Yo",
        ),
    ],
    ids=range(4),
)
def test_the_system_text_is_part_of_the_prompt(base, tmp_path, tokenise, flags, template, expected):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = template or tokenizer.chat_template
    tokenizer.save_pretrained(tmp_path / "own")
    line = {"system": "join", "prompt": "Hi", "response": " Yo", "id": "a1", "note": "b"}
    (tmp_path / "one.jsonl").write_text(json.dumps(line))
    tokens = np.array(tokenise("one.jsonl", "--model=own", "--ignore=note", *flags))
    encode = functools.partial(tokenizer.encode, add_special_tokens=False)
    assert tokens.tolist() == encode(expected)
    targets = tokens[np.fromfile("out.mask", bool)]
    assert targets.tolist() == encode(expected[expected.index(" Yo") :])
