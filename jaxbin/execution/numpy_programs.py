"""Translate a JAX function of scalars to NumPy calls, so that a small job compiles nothing.

Autodiff has already been applied in the jaxpr. Each element of each of its arrays gets a register,
which holds one value for every row. So an operation on shapes only rearranges register indices.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.extend.core import Literal

from jaxbin.core.special import use_native_functions
from jaxbin.core.tracing import trace_in_float64

type _Instruction = tuple[Callable[..., Any], tuple[int, ...]]  # A function, and its operands.


def _select_case(condition: Any, if_false: Any, if_true: Any) -> Any:
    return np.where(condition, if_true, if_false)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide,
    "neg": np.negative, "abs": np.abs, "max": np.maximum, "min": np.minimum, "square": np.square,
    "exp": np.exp, "log": np.log, "log1p": np.log1p, "expm1": np.expm1, "sqrt": np.sqrt,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal,
    "ne": np.not_equal, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert,
    "is_finite": np.isfinite, "select_n": _select_case, "integer_pow": operator.pow,
    "convert_element_type": np.asarray,
}  # fmt: skip
_IDENTITIES = ("optimization_barrier", "stop_gradient", "copy")
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


class NumpyProgram(NamedTuple):
    """The registers are the arguments, followed by one for each constant or instruction."""

    registers: list[Any]  # The constants, and None elsewhere. The arguments are omitted.
    instructions: list[tuple[int, _Instruction]]  # Each has the register of its result.
    output_registers: list[int]
    output_treedef: Any  # None if the function could not be translated.

    def __call__(self, arguments: list[Any], shape: tuple[int, ...]) -> Any:
        """Return the stacked outputs, for float64 `arguments` that broadcast to `shape`."""
        values, outputs = arguments + self.registers, np.empty((len(self.output_registers), *shape))
        with np.errstate(all="ignore"):
            for target, (function, operands) in self.instructions:
                values[target] = function(*[values[index] for index in operands])
        for index, register in enumerate(self.output_registers):
            outputs[index] = values[register]
        return outputs


def translate_function(function: Callable[..., Any], treedef: Any) -> NumpyProgram:
    """Translate `function`, whose arguments are a pytree of scalars with structure `treedef`."""
    scalars = treedef.unflatten([jax.ShapeDtypeStruct((), np.float64)] * treedef.num_leaves)
    with use_native_functions(True):
        jaxpr, outputs = trace_in_float64(function, *scalars)
    translator = _Translator(treedef.num_leaves)
    try:
        results = translator.translate_jaxpr(jaxpr, list(map(np.array, range(treedef.num_leaves))))
    except NotImplementedError:
        return NumpyProgram([], [], [], None)
    return translator.build_program(list(map(int, results)), jax.tree.structure(outputs))


class _Translator:
    """Emits instructions, folding constants and reusing common subexpressions."""

    def __init__(self, argument_count: int) -> None:
        self._argument_count = argument_count
        self._constants: list[Any] = [None] * argument_count
        self._registers: dict[Any, int] = {}  # By instruction, or by a constant's repr.

    def translate_jaxpr(self, jaxpr: Any, arguments: list[Any]) -> list[Any]:
        """Return the register indices of the outputs, given those of the `arguments`."""
        variables = dict(zip(jaxpr.invars, arguments, strict=True))
        variables.update(zip(jaxpr.constvars, map(self._add_constants, jaxpr.consts), strict=True))

        def read_atom(atom: Any) -> Any:
            if isinstance(atom, Literal):
                return self._add_constants(np.asarray(atom.val, cast(Any, atom.aval).dtype))
            return variables[atom]

        for equation in jaxpr.eqns:
            results = self._translate_equation(equation, list(map(read_atom, equation.invars)))
            variables.update(zip(equation.outvars, results, strict=True))
        return list(map(read_atom, jaxpr.outvars))

    def build_program(self, outputs: list[int], treedef: Any) -> NumpyProgram:
        """Return the program of the instructions that the registers `outputs` depend on."""
        needed, instructions = set(outputs), []
        for instruction, register in reversed(self._registers.items()):
            if register in needed and self._constants[register] is None:
                needed.update(instruction[1])
                instructions.append((register, instruction))
        constants = self._constants[self._argument_count :]
        return NumpyProgram(constants, instructions[::-1], outputs, treedef)

    def _translate_equation(self, equation: Any, inputs: list[Any]) -> Any:
        name, params, output = equation.primitive.name, equation.params, equation.outvars[0].aval
        if name in _CALLS:
            return self.translate_jaxpr(params[_CALLS[name]], inputs)
        if name in _IDENTITIES:
            return inputs
        if name == "iota":
            return [
                self._add_constants(np.indices(output.shape, output.dtype)[params["dimension"]])
            ]
        if name not in _ELEMENTWISE:
            return _rearrange_registers(name, params, inputs, output.shape)
        # JAX's integer division, and its selection by an integer, differ from NumPy's.
        dtype = equation.invars[0].aval.dtype
        if (name == "div" and dtype.kind != "f") or (name == "select_n" and dtype.kind != "b"):
            raise NotImplementedError(name)
        if name == "convert_element_type" and dtype == output.dtype:
            return inputs
        if name in ("integer_pow", "convert_element_type"):
            inputs = [*inputs, self._add_constant(params.get("y", output.dtype))]
        emit = np.vectorize(partial(self._emit_instruction, _ELEMENTWISE[name]), [int])
        return [emit(*inputs)]

    def _emit_instruction(self, function: Callable[..., Any], *operands: int) -> int:
        constants = [self._constants[register] for register in operands]
        if all(value is not None for value in constants):
            with np.errstate(all="ignore"):
                return self._add_constant(function(*constants)[()])
        if function is np.multiply and 1 in constants:
            return operands[1 - constants.index(1)]
        return self._add_register((function, tuple(map(int, operands))), None)

    def _add_constants(self, values: Any) -> Any:
        array = np.asarray(values)
        return np.reshape([self._add_constant(value) for value in array.flat], array.shape)

    def _add_constant(self, value: Any) -> int:
        return self._add_register(repr(value), value)

    def _add_register(self, key: Any, constant: Any) -> int:
        if key not in self._registers:
            self._registers[key] = len(self._constants)
            self._constants.append(constant)
        return self._registers[key]


def _rearrange_registers(name: str, params: Any, inputs: list[Any], shape: tuple[int, ...]) -> Any:
    """Apply the primitive `name`, which only moves elements, to arrays of register indices."""
    first = inputs[0]
    match name:
        case "broadcast_in_dim":
            new_axes = tuple(set(range(len(shape))) - set(params["broadcast_dimensions"]))
            return [np.broadcast_to(np.expand_dims(first, new_axes), shape)]
        case "squeeze" | "reshape" if name == "squeeze" or params["dimensions"] is None:
            return [first.reshape(shape)]
        case "transpose":
            return [first.transpose(params["permutation"])]
        case "split":
            return np.split(first, np.cumsum(params["sizes"])[:-1], params["axis"])
    raise NotImplementedError(name)
