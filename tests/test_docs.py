"""The manual against the code: its links, switches, flags and paths."""

import argparse
import re
from pathlib import Path

import pytest

import rocm_moe_plugin
from rocm_moe_plugin.cli.app import parser
from rocm_moe_plugin.settings import SWITCHES

ROOT = Path(__file__).parents[1]
PACKAGE, DOCS = ROOT / "rocm_moe_plugin", ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md"), *ROOT.glob("benchmarks/results/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_relative_links_and_their_anchors_resolve(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(link)] == []


@each_page
def test_every_path_that_a_page_names_exists(page):
    """A path starts at the root, the package or an operator. Of NAME.py, the folder must exist."""

    def exists(path):
        path = path.partition("NAME")[0]
        return any((base / path).exists() for base in (ROOT, PACKAGE, PACKAGE / "topk"))

    quoted = re.findall(r"`([\w./-]+)`", prose(page))
    paths = [name for name in quoted if name.endswith((".py", ".sh", ".txt", "/"))]
    paths += [name for name in quoted if name.startswith(("examples/", ".ci/", "Makefile"))]
    assert [path for path in paths if not exists(path)] == []


def test_the_architecture_page_names_every_folder():
    folders = {f"`{path.parent.name}/`" for path in PACKAGE.glob("*/__init__.py")}
    assert [name for name in folders if name not in prose(DOCS / "architecture.md")] == []


def test_the_readme_lists_every_page():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_source_names_only_pages_that_exist():
    folders = "rocm_moe_plugin", "benchmarks", "emulator", "examples", "testing", "tests"
    sources = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    named = {name for path in sources for name in re.findall(r"docs/\w+\.md", path.read_text())}
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_documented_switches_are_the_real_ones():
    def named(text):
        return set(re.findall(r"ROCM_MOE_[A-Z_]+", text))

    assert named(prose(DOCS / "serving.md")) == set(SWITCHES)
    assert named("".join(page.read_text() for page in PAGES)) == set(SWITCHES)


def commands_and_flags(command):
    for action in command._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            for name, subcommand in action.choices.items():
                yield from (name, *commands_and_flags(subcommand))


def test_every_command_and_flag_is_documented():
    documented = set(re.findall(r"[\w-]+", (DOCS / "cli.md").read_text()))
    assert set(commands_and_flags(parser())) - documented == set()


def test_every_public_name_is_documented():
    documented = set(re.findall(r"\w+", (DOCS / "api.md").read_text()))
    assert set(rocm_moe_plugin.__all__) - documented == set()
