"""A new public name must reach the compatibility program and the API page."""

import re
from pathlib import Path

import pytest

UMBRELLA = Path("lockstep.h")
HARNESS = Path("tests/harness/testing.h")
INCLUDE = re.compile(r'#include "lockstep/(.*?)"')
HIDDEN = re.compile(
    r"namespace (?:(?:lockstep::)?internal|torch::\w+|c10d) \{.*?\}  // namespace"
    r"|^ private:.*?^\};",
    re.S | re.M,
)
FUNCTION_BODY = re.compile(r"^(\w[^\n]*\)) \{\n.*?^\}$", re.S | re.M)
DECLARATIONS = [
    r"\b(?:class|struct|using) (?:\[\[nodiscard\]\] )?(\w+)",
    r"TORCH_ARG\(.*, (\w+)\)",
    r"(?<!::)\b(k[A-Z]\w+)\b",
    # Functions and fields, which begin with a type, at most one level deep.
    r"^(?:  )?(?!return|TORCH_ARG)[\w\[][\w:<>,&*\[\] ]*[\w>&*] (\w+)(?:\(|;| = )",
]


def public_headers():
    return [Path(name) for name in INCLUDE.findall(UMBRELLA.read_text())]


def names_in(header):
    code = re.sub(r"//.*", "", HIDDEN.sub("", header.read_text()))
    code = FUNCTION_BODY.sub(r"\1;", code)
    names = {name for pattern in DECLARATIONS for name in re.findall(pattern, code, re.M)}
    return names - {"operator"}


def test_public_headers_include_only_each_other():
    for header in public_headers():
        text = header.read_text()
        assert {Path(name) for name in INCLUDE.findall(text)} <= set(public_headers())
        assert "absl" not in text


def test_each_kind_of_name_is_found():
    found = set().union(*map(names_in, public_headers()))
    assert {"Work", "Schedule", "keep_last", "kZero1", "barrier", "init", "swap_bytes"} <= found
    assert not {"Engine", "stride", "runtime_", "model"} & found


@pytest.mark.parametrize(
    ("file", "headers"),
    [
        ("tests/api/every_name.cc", public_headers()),
        ("tests/harness/testing_test.cc", [HARNESS]),
        ("docs/api.md", [*public_headers(), HARNESS]),
    ],
)
def test_every_public_name_appears(file, headers):
    text = Path(file).read_text()
    code = (
        " ".join(re.findall("`(.*?)`", text)) if file.endswith(".md") else re.sub("//.*", "", text)
    )
    words = set(re.findall(r"\w+", code))
    assert [name for header in headers for name in names_in(header) - words] == []
