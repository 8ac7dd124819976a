"""The pages in docs/reference list every public name, and public callables have docstrings."""

import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import jaxbin as jb
from jaxbin.plot import accessors

REFERENCE_DIRECTORY = Path(__file__).parent.parent / "docs" / "reference"


def collect_public_objects():
    """Return the public functions and classes, keyed by dotted path."""
    names_by_module = {
        module: getattr(module, "__all__", None)
        or [name for name, value in vars(module).items() if is_defined_in(value, module)]
        for module in (jb, jb.core, jb.datasets, jb.plot, jb.sklearn, accessors)
    }
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module, names in names_by_module.items()
        for name in names
        if not name.startswith("_") and not inspect.ismodule(getattr(module, name))
    }


def is_defined_in(value, module):
    return getattr(value, "__module__", None) == module.__name__


def collect_public_callables():
    """Return the public objects, and the public methods that jaxbin defines for its classes."""
    objects = collect_public_objects()
    methods = {
        f"{path}.{name}": getattr(cls, name)
        for path, cls in objects.items()
        for base in getattr(cls, "__mro__", ())
        for name in vars(base)
        if base.__module__.startswith("jaxbin")
        and not name.startswith("_")
        and callable(getattr(cls, name))
    }
    return objects | methods


def has_docstring(value):
    """Dataclasses and named tuples generate `Name(fields)` as `__doc__`, which does not count."""
    generated_prefix = f"{getattr(value, '__name__', '')}("
    return bool(value.__doc__) and not value.__doc__.startswith(generated_prefix)


def read_reference_paths():
    """Return the dotted paths in the pages' mkdocstrings directives."""
    text = "\n".join(page.read_text() for page in REFERENCE_DIRECTORY.glob("*.md"))
    return set(re.findall(r"^::: (\S+)", text, re.M))


def test_reference_lists_every_public_name():
    paths = read_reference_paths()
    # The directive for a module renders every name in its `__all__`.
    missing = [p for p in collect_public_objects() if paths.isdisjoint({p, p.rpartition(".")[0]})]
    assert not missing


def test_reference_paths_resolve():
    for path in read_reference_paths():
        resolve_name(path)


def test_public_callables_have_docstrings():
    assert not [p for p, value in collect_public_callables().items() if not has_docstring(value)]


def test_documented_arguments_exist():
    """The site build only logs such a mismatch, even in strict mode."""
    for path, value in collect_public_callables().items():
        if section := re.search(r"^Args:\n((?: .*\n?)+)", inspect.getdoc(value) or "", re.M):
            documented = set(re.findall(r"^    \**(\w+):", section[1], re.M))
            assert documented <= inspect.signature(value).parameters.keys(), path
