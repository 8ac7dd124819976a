"""Griffe extensions that prepare docstrings for the API reference. zensical.toml loads them."""

import copy
import re
from typing import Any

import griffe


class FencedDoctests(griffe.Extension):
    """Fence any unindented doctest, because Markdown would render `>>>` as block quotes."""

    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"^>>> .*(?:\n.+)*", r"```pycon\n\g<0>\n```", obj.docstring.value, flags=re.M
            )


class PlotAccessors(griffe.Extension):
    """Replace each `name = wrapper(function)` in an accessor class by a documented method.

    Static analysis sees only an attribute there. The method has the docstring and the signature
    of `function`, without the first parameter, which the accessor supplies.
    """

    def on_package(self, *, pkg: griffe.Module, **kwargs: Any) -> None:
        for accessor in pkg["plot.accessors"].classes.values():
            if accessor.is_alias:
                continue
            for name, attribute in accessor.attributes.items():
                if isinstance(attribute.value, griffe.ExprCall):
                    function = pkg.modules_collection[attribute.value.arguments[0].canonical_path]
                    accessor.set_member(name, build_method(attribute, function))


def build_method(attribute: griffe.Attribute, function: griffe.Function) -> griffe.Function:
    """Return a method named like `attribute`: `function` without its first parameter."""
    bound_parameter, *parameters = function.parameters
    method = griffe.Function(
        attribute.name,
        lineno=attribute.lineno,
        parameters=griffe.Parameters(*map(copy.copy, parameters)),
        returns=function.returns,
    )
    # An entry in `Args:` is one indented line, and any continuation lines indented further.
    entry_pattern = rf"^    {bound_parameter.name}:.*\n(?:        .*\n)*"
    text = re.sub(entry_pattern, "", function.docstring.value + "\n", flags=re.M)
    method.docstring = griffe.Docstring(text, parent=method, parser="google")
    return method
