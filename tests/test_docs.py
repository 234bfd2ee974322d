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


FEATURE_TESTS = {  # for each "yes" in the table of what works: in vLLM, and in SGLang
    "tensor parallelism": (
        "engines/vllm/test_engine.py test_one_ranks_failed_check_sends_both_ranks_to_vllms_router",
        "engines/sglang/test_server.py test_two_ranks_share_mxfp4_experts_and_agree_on_the_router",
    ),
    "expert parallelism": (
        "engines/vllm/test_engine.py test_vllm_serve_with_an_idle_data_parallel_rank",
        "engines/sglang/test_server.py test_two_ranks_share_mxfp4_experts_and_agree_on_the_router",
    ),
    "data parallelism": ("engines/vllm/test_engine.py test_vllm_serve_with_an_idle_data", None),
    "speculative decoding (MTP)": (
        "engines/vllm/test_speculative.py test_the_tokens_stay",
        "gpu/test_sglang.py test_with_mtp_the_tokens_stay_the_same",
    ),
    "weight reloads": (
        "engines/vllm/test_engine.py test_reloaded_weights_are_shuffled_once_in_place",
        "engines/sglang/test_weights.py test_an_update_from_disk_keeps_the_storage",
    ),
    "graph capture": (
        "gpu/test_vllm.py test_our_kernels_ran_compiled_and_captured",
        "gpu/test_sglang.py test_decode_replays_graphs_that_hold_our_kernels",
    ),
    "torch.compile": (
        "engines/vllm/test_engine.py test_a_warm_compile_cache_is_right_after",
        "engines/sglang/test_race.py test_few_tokens_go_to_our_experts_and_more_to_aiters",
    ),
}


def test_each_feature_that_is_said_to_work_has_a_test():
    table = prose(DOCS / "engines.md").partition("## What works")[2].partition("\n## ")[0]
    rows = re.findall(r"(?m)^\| (.+?) \| (.+?) \| (.+?) \|$", table)
    claims = [
        FEATURE_TESTS[feature][engine].split()
        for feature, *cells in rows
        for engine, cell in enumerate(cells)
        if cell.startswith("yes")
    ]
    assert claims and all(f"def {name}" in (ROOT / "tests" / f).read_text() for f, name in claims)
