"""The shell examples of the README and the docs."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


class Example(NamedTuple):
    line: str
    variables: dict[str, str]
    words: list[str]


def shell_examples(start=""):
    """Those whose command begins with `start`."""
    blocks = [block for page in PAGES for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)]
    examples = []
    for line in dict.fromkeys("".join(blocks).replace("\\\n", "").splitlines()):
        assignments, command = re.fullmatch(r"((?:\w+=(?:\$\(.*?\)|\S*) +)*)(.*)", line).groups()
        if command.startswith(start):
            variables = dict(re.findall(r"(\w+)=(\S*)", assignments))
            examples.append(Example(line, variables, shlex.split(command, comments=True)))
    assert examples, start
    return examples
