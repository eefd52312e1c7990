"""The examples in the README and the manual work, and print what they show."""

import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import click
import pytest

from gpu_iforest.cli import cli

ROOT = Path(__file__).parents[2]
TEXTS = {page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
BLOCKS = {name: re.findall(r"^```(\w+)\n(.*?)^```", text, re.S | re.M) for name, text in TEXTS.items()}


def commands(block):
    return block.replace("\\\n", " ").splitlines()


def shell(line, run):
    """What a line prints. The program runs in this process, which spares its start-up."""
    program, *words = shlex.split(line, comments=True)
    if program != "gpu-iforest":
        return subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout
    with ExitStack() as stack:
        feed = stack.enter_context(Path(words[words.index("<") + 1]).open("rb")) if "<" in words else None
        return run(*before_redirection(words), input=feed).output


def before_redirection(words):
    return words[: next((at for at, word in enumerate(words) if word in ("<", ">", "|")), None)]


def skeleton(text):
    """Without numbers and padding, since another processor may round a fit differently."""
    return re.sub(r" +", " ", re.sub(r"\d[\d.,]*", "0", text))


@pytest.mark.parametrize("page", [name for name, blocks in BLOCKS.items() if blocks])
def test_a_pages_examples_run(page, run):
    if "gpu-iforest sample" in TEXTS[page]:
        for path in list(Path().iterdir()):
            path.unlink()
    names = {}
    for language, block in BLOCKS[page]:
        assert language in ("python", "sh", "console", "bash")
        if language == "python":
            exec(block, names)
        elif language == "sh":
            for line in commands(block):
                shell(line, run)
        elif language == "console":
            for line, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
                pattern = ".*".join(map(re.escape, skeleton(shown).split("...\n")))
                printed = shell(line, run)
                assert re.fullmatch(pattern, skeleton(printed), re.S), printed


@pytest.mark.parametrize("page", [name for name, blocks in BLOCKS.items() if "bash" in dict(blocks)])
def test_commands_that_cannot_run_here_are_parsed(page):
    for line in (line for language, block in BLOCKS[page] if language == "bash" for line in commands(block)):
        if line.startswith("gpu-iforest "):
            name, *words = before_redirection(shlex.split(line, comments=True)[1:])
            command = cli.commands[name]
            command.make_parser(click.Context(command)).parse_args(words)


def test_the_readme_links_to_every_page_and_no_other():
    assert set(re.findall(r"\(docs/([\w-]+\.md)", TEXTS["README.md"])) == set(TEXTS) - {
        "README.md",
        "index.md",
    }
