"""The documentation's code blocks run, and its links and names are valid."""

import re

import jax
import pytest
from matplotlib import pyplot as plt

from jaxbin.data.formula import builtin_functions
from tests.support import REPOSITORY_ROOT

TOP_LEVEL_PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
ALL_PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/**/*.md"))]
CODE_BY_PAGE = {
    page.name: "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
    for page in TOP_LEVEL_PAGES
}


@pytest.mark.parametrize("name", [name for name, code in CODE_BY_PAGE.items() if code])
def test_code_blocks_run_without_error_or_warning(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    try:
        exec(compile(CODE_BY_PAGE[name], name, "exec"), namespace)
    finally:
        jax.config.update("jax_enable_x64", False)  # The page on jaxbin.core enables it.
        plt.close("all")
    assert namespace.keys() & {"jb", "BinaryRegression"}


def test_documentation_links_resolve():
    for page in ALL_PAGES:
        links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
        for path, anchor in links:
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert anchor in [
                    re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")
                    for heading in headings
                ]


def test_install_commands_use_the_local_clone():
    """No package index has this project, so its name could resolve to another one."""
    sources = [*REPOSITORY_ROOT.glob("jaxbin/**/*.py"), *REPOSITORY_ROOT.glob("examples/*.*")]
    for path in ALL_PAGES + sources:
        assert not re.search(r"pip install\W+jaxbin", path.read_text()), path


def test_memory_fraction_variable_has_its_current_name():
    (name,) = set(
        re.findall(r"XLA_\w+_MEM_FRACTION", (REPOSITORY_ROOT / "docs/devices.md").read_text())
    )
    assert name == "XLA_CLIENT_MEM_FRACTION"


def test_every_formula_function_is_documented():
    listed = set(re.findall(r"`([\w.]+)[(`]", (REPOSITORY_ROOT / "docs/formulas.md").read_text()))
    assert {
        *builtin_functions.RESERVED_FUNCTIONS,
        *builtin_functions.R_FUNCTIONS,
        *builtin_functions.CONSTANTS,
    } <= listed
