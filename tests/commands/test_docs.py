"""The docs agree with the code."""

import ast
import pkgutil
import re
import runpy

import pytest
from support import ROOT

import incantation_jax

DOCS = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_reference_pages_are_what_make_docs_writes():
    for name, page in runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["PAGES"].items():
        assert (ROOT / "docs" / name).read_text() == "\n".join(page()) + "\n"


@pytest.mark.parametrize("page", DOCS, ids=lambda path: path.name)
def test_each_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_each_function_that_the_method_page_names_exists():
    names = re.findall(r"`(\w+/[\w/]+)\.py:([\w.]+)`", (ROOT / "docs" / "method.md").read_text())
    assert len(names) > 20
    for file, name in names:
        pkgutil.resolve_name(f"incantation_jax.{file.replace('/', '.')}:{name}")


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_touches_only_public_names(example):
    for node in ast.walk(ast.parse(example.read_text())):
        if isinstance(node, ast.ImportFrom):
            is_envs = (node.module, node.names[0].name) == ("incantation_jax", "envs")
            assert is_envs or not node.module.startswith("incantation_jax")
        elif isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_") or node.attr == "_replace"  # A named tuple's.
            if getattr(node.value, "id", "") == "incantation_jax":
                assert node.attr in incantation_jax.__all__
