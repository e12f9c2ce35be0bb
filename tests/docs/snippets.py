"""Prints the C++ blocks of the given Markdown files as one source file, each in a function."""

import re
import sys
from pathlib import Path

print('#include "tests/docs/context.h"')
for name in sys.argv[1:]:
    page = Path(name).read_text() if name.endswith(".md") else ""
    for block in re.finditer(r"^```cpp\n(.*?)^```", page, re.S | re.M):
        line = page.count("\n", 0, block.start(1)) + 1
        include = re.compile("^#include.*", re.M)
        print(*include.findall(block[1]), sep="\n")
        code = f'#line {line} "{name}"\n{include.sub("", block[1])}'
        function = re.sub(r"\W", "_", f"{name}_{line}")
        print(code if "TEST(" in code else f"void {function}() {{\n{code}}}")
