"""Encode evaluated factors as design columns with formulaic, without copying the columns.

formulaic decides the columns and their names. This module adds fast paths and validates levels.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache, partial, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import ModelSpec
from formulaic.errors import FormulaicError
from formulaic.materializers import FactorValues, PandasMaterializer
from formulaic.parser.types import Factor

from jaxbin.array_types import NumericArray
from jaxbin.data.column_types import find_numeric_levels, is_mostly_numeric, require_consistent_case
from jaxbin.data.design import require_column_limit
from jaxbin.data.formula.categorical_functions import require_known_levels
from jaxbin.data.formula.contrasts import encode_categorical, encode_dummies
from jaxbin.data.formula.expression_values import (
    convert_to_float,
    is_categorical,
    is_logical,
    unwrap_values,
)
from jaxbin.data.formula.marginality import require_same_span_as_r
from jaxbin.data.validation import build_non_numeric_error, format_value
from jaxbin.errors import InputError
from jaxbin.execution.sparse_columns import (
    SparseColumn,
    SparseColumns,
    build_parts,
    compute_rowwise_kronecker,
    hstack_sparse,
)

_DEFAULT_CONTRAST_FACTOR = re.compile(r"C\(\w+\)")
_MAX_CROSSED_FACTORS = 10  # formulaic enumerates every subset of a term's factors.
# A string column with more rows than this, all distinct, is rejected as an identifier.
_MAX_UNIQUE_TEXT = 100
# A categorical with more number-like levels than this, beside other text, is a labelled number.
_MAX_NUMERIC_LEVELS = 10


class ColumnStructure(NamedTuple):
    """How the design's columns are built from components, the columns of the encoded factors.

    Attributes:
        products: For each design column, its scale and the components whose product it is.
        components: The names of a factor's components, by (factor name, is reduced rank).
        discrete_factors: The categorical and boolean factors, which have no derivative.
    """

    products: dict[str, tuple[float, tuple[str, ...]]]
    components: dict[tuple[str, bool], tuple[str, ...]]
    discrete_factors: set[str]


class Materializer(PandasMaterializer):
    """A formulaic materializer for factors that are already evaluated.

    An instance serves one call of `build_columns` or `encode_factor`, then releases its values.

    Args:
        values: Each factor's values in the complete rows, by source text.
        row_count: The number of complete rows.
        text_columns: The string columns that were not declared as categorical.
    """

    INTERFACE_EXPLICIT_OVERRIDES = False  # Otherwise formulaic requires its @override decorator.

    def __init__(
        self, values: Mapping[str, Any], row_count: int, text_columns: Collection[str]
    ) -> None:
        self._column_count, self.column_structure = 0, ColumnStructure({}, {}, set())
        self._values, self._text_columns = dict(values), text_columns
        super().__init__(range(row_count))

    @property
    def data_context(self) -> Mapping[str, Any]:
        return {}

    def build_columns(self, terms: Any) -> tuple[dict[str, NumericArray], ModelSpec]:
        """Encode `terms`, which are formulaic's parsed terms or a fitted `ModelSpec`.

        Returns:
            The design's columns by name, each of shape (row_count,) and possibly sparse, and the
            spec that encodes new rows in the same way.
        """
        try:
            with np.errstate(all="ignore"):  # Non-finite values are reported later, by column.
                matrix: Any = self.get_model_matrix(terms, output="pandas", na_action="ignore")
        except InputError:
            raise
        except (FormulaicError, ValueError, TypeError) as error:
            raise InputError(f"The formula cannot be evaluated: {error}") from error
        finally:
            self._release_rows()
        return _index_by_name(matrix.__wrapped__), matrix.model_spec

    def encode_factor(
        self, factor: Factor, spec: ModelSpec, reduced_ranks: Sequence[bool]
    ) -> dict[str, NumericArray]:
        """Return the columns of `factor` by name, encoded as in the fitted `spec`.

        The factor is encoded once for each flag in `reduced_ranks`, and the results are merged.
        """
        values = self._evaluate_factor(factor, ModelSpec(formula=[], na_action="ignore"), set())
        with np.errstate(all="ignore"):
            encodings = [self._encode_evaled_factor(values, spec, [], r) for r in reduced_ranks]
        self._release_rows()
        return {n: self._to_real_array(n, v) for columns in encodings for n, v in columns.items()}

    def _release_rows(self) -> None:
        """Free the per-row values now.

        formulaic's reference cycles would retain them, and a stream's blocks would accumulate.
        """
        for cache in (self._values, self.factor_cache, self.encoded_cache):
            cache.clear()

    def _lookup(self, name: str) -> tuple[Any, set[Any]]:
        values = self._values[name]
        if type(values) is not FactorValues and is_logical(values):
            # As in R, a boolean is a factor: both levels get a column if its marginal term
            # is absent.
            return FactorValues(values, kind="numerical", spans_intercept=True), set()
        return values, set()

    def _evaluate(self, expr: str, metadata: Any, spec: ModelSpec) -> tuple[Any, set[Any]]:
        return self._lookup(expr)

    def _get_scoped_terms(self, terms: Any, ensure_full_rank: bool = True) -> Any:
        """Yield each term with its scoped terms, which say which factors are at reduced rank.

        They are cached, because they are slow to compute and depend only on the factors' kinds.
        """
        metadata = {name: factor.metadata for name, factor in self.factor_cache.items()}
        kinds = {name: (m.kind, m.spans_intercept) for name, m in metadata.items()}
        term_factors = [[factor.expr for factor in term.factors] for term in terms]
        cache = _get_scope_cache(tuple(tuple((n, kinds[n]) for n in f) for f in term_factors))
        if not cache:
            spanning = {name for name, m in metadata.items() if m.spans_intercept}
            if any(len(spanning.intersection(f)) > _MAX_CROSSED_FACTORS for f in term_factors):
                raise InputError(
                    f"A term crosses more than the limit of {_MAX_CROSSED_FACTORS} factors. "
                    "Combine some of them into one column."
                )
            variable_factors = [tuple(n for n in f if n in self._values) for f in term_factors]
            require_same_span_as_r(variable_factors, spanning)
            scopes = super()._get_scoped_terms(terms, ensure_full_rank)
            cache[:] = [[s.copy(without_values=True) for s in scoped] for _, scoped in scopes]
        for term, scoped_terms in zip(terms, cache, strict=True):
            yield term, [scoped.rehydrate(self.factor_cache) for scoped in scoped_terms]

    def _is_categorical(self, values: Any) -> bool:
        return is_factor(values)

    def _encode_evaled_factor(
        self, factor: Any, spec: ModelSpec, drop_rows: Sequence[int], reduced_rank: bool = False
    ) -> dict[str, Any]:
        """Validate and encode one factor, and record its components in `column_structure`."""
        name, values = factor.expr, factor.values.__wrapped__
        has_levels = factor.metadata.kind is Factor.Kind.CATEGORICAL
        fitted_kind, state = spec.encoder_state.get(name, (None, {}))
        if fitted_kind is Factor.Kind.CATEGORICAL:
            has_levels = True
            if spec.structure and "categories" in state:
                require_known_levels(name, values, state["categories"])
        elif has_levels and fitted_kind is not None:
            raise build_non_numeric_error(f"Column {name!r}", pd.Categorical(values))
        elif has_levels:
            self._require_valid_levels(factor.factor, values)
        elif fitted_kind is None and is_logical(values):
            state["is_logical"] = True
        encode = partial(
            super()._encode_evaled_factor, spec=spec, drop_rows=drop_rows, reduced_rank=reduced_rank
        )
        if isinstance(values, pd.Series) and not has_levels:
            spec.encoder_state[name], encoded = (factor.metadata.kind, state), {name: values}
            if state.get("is_logical") and not reduced_rank:
                complement = ~values if values.dtype == bool else 1 - convert_to_float(values)
                encoded = {f"{name}[False]": complement, f"{name}[True]": values}
        elif has_levels and np.ndim(values) == 1:
            is_default = factor.metadata.encoder is None or _DEFAULT_CONTRAST_FACTOR.fullmatch(name)
            if encoded := encode_dummies(name, values, state, reduced_rank) if is_default else {}:
                spec.encoder_state[name] = Factor.Kind.CATEGORICAL, state
            else:
                encoded = encode_categorical(encode, factor, len(state.get("categories", ())))
        else:
            encoded = encode(factor)
        self.column_structure.components[name, reduced_rank] = tuple(encoded)
        if has_levels or state.get("is_logical"):
            self.column_structure.discrete_factors.add(name)
        return encoded

    def _require_valid_levels(self, factor: Factor, values: Any) -> None:
        """Raise if the levels of a categorical `factor` are unusable or suggest a data error."""
        name = factor.expr
        array = values.array if isinstance(values, pd.Series) else pd.Series(values).array
        # Every category occurs: `select_rows` dropped the unused ones with the incomplete rows.
        levels = (array.categories if is_categorical(values) else array.unique()).tolist()
        if array.isna().any():
            raise InputError(
                f"The factor {name!r} leaves some rows without a level. Give them one."
            )
        is_column = factor.eval_method is Factor.EvalMethod.LOOKUP
        is_text = name in self._text_columns
        factor_hint = f"; or write C({name}) if each value is a level of its own"
        if is_column and (is_text or _has_mixed_levels(levels)) and is_mostly_numeric(array):
            raise build_non_numeric_error(f"Column {name!r}", array, factor_hint)
        require_column_limit(len(levels), f"The factor {name!r}")
        if len(levels) == 1:
            cause = f"The factor {name!r} is {format_value(levels[0])} in every row used"
            raise InputError(cause, "Leave it out.")
        if is_text and len(levels) == len(values) > _MAX_UNIQUE_TEXT:
            raise InputError(
                f"Column {name!r} has a different text in each of its {len(levels):,} rows, such "
                f"as {levels[0]!r}, like an identifier. Leave it out{factor_hint}."
            )
        if not name.startswith("C("):
            subject = "Column" if is_column else "The factor"
            require_consistent_case(levels, f"{subject} {name!r}", factor_hint)

    def _encode_constant(
        self, value: Any, metadata: Any, encoder_state: Any, spec: ModelSpec, drop_rows: Any
    ) -> Any:
        return np.broadcast_to(float(value), self.nrows)

    def _get_columns_for_term(
        self, factors: list[dict[str, Any]], spec: ModelSpec, scale: float = 1
    ) -> dict[str, Any]:
        """Return a term's columns: the products of one column from each encoded factor."""
        self._column_count += math.prod(map(len, factors))
        require_column_limit(self._column_count, "The formula")
        arrays = [{name: self._to_real_array(name, v) for name, v in f.items()} for f in factors]
        columns, sparse = dict[str, Any](), None
        if any(isinstance(column, SparseColumn) for f in arrays for column in f.values()):
            matrix = compute_rowwise_kronecker(
                [hstack_sparse(build_parts(f.values())) for f in arrays]
            )
            sparse = SparseColumns(matrix if scale == 1 else matrix * scale)
        # The reversals make the first factor's columns vary fastest, as in formulaic.
        for j, combination in enumerate(product(*(factor.items() for factor in reversed(arrays)))):
            names, values = zip(*reversed(combination), strict=True)
            name, values = ":".join(names), values if scale == 1 else (*values, scale)
            columns[name] = reduce(_multiply_columns, values) if sparse is None else sparse[j]
            self.column_structure.products[name] = scale, names
        return columns

    def _to_real_array(self, name: str, values: Any) -> Any:
        """Return `values` as a real array of shape (row_count,). Sparse columns pass through."""
        if isinstance(values, SparseColumn):
            return values
        values = unwrap_values(values)
        if isinstance(getattr(values, "dtype", None), pd.BooleanDtype):
            values = convert_to_float(values)
        array = np.asarray(values.values if isinstance(values, pd.Series) else values)
        if array.dtype.kind not in "biuf":
            raise InputError(
                f"The term {name!r} has type {array.dtype}. Convert it to real numbers, or wrap it "
                "in C() to make a factor of it."
            )
        if array.shape != (self.nrows,):
            raise InputError(
                f"The term {name!r} has shape {array.shape}, but {self.nrows:,} rows are complete. "
                "Build it from columns of the data."
            )
        return array

    def _combine_columns(self, cols: Any, spec: ModelSpec, drop_rows: Sequence[int]) -> Any:
        """Return the (name, column) pairs as they are, since building a frame would copy them."""
        return cols


def is_factor(values: Any) -> bool:
    """Return whether an expression's `values` are encoded as a categorical factor."""
    if type(values) is FactorValues and values.__formulaic_metadata__.encoder is not None:
        return values.__formulaic_metadata__.kind is Factor.Kind.CATEGORICAL
    return getattr(unwrap_values(values), "dtype", np.dtype(float)).kind in "OSU"


def _has_mixed_levels(levels: list[Any]) -> bool:
    """Return whether `levels` mix numbers with text, as in a partly labelled Stata variable."""
    text = [level for level in levels if isinstance(level, str)]
    if len(text) < len(levels):
        return bool(text)
    return len(levels) > _MAX_NUMERIC_LEVELS and (
        _MAX_NUMERIC_LEVELS < find_numeric_levels(levels).sum() < len(levels)
    )


@lru_cache(maxsize=256)
def _get_scope_cache(term_signatures: tuple[Any, ...]) -> list[Any]:
    """Return the shared list of scoped terms for `term_signatures`. The first caller fills it."""
    return []


def _index_by_name(columns: list[tuple[str, NumericArray]]) -> dict[str, NumericArray]:
    """Return the (name, column) pairs as a dict, or raise if a name is duplicated."""
    if len(columns_by_name := dict(columns)) < len(columns):
        ((name, _),) = Counter(name for name, _ in columns).most_common(1)
        raise InputError(f"Two terms are named {name!r}. Rename a column.")
    return columns_by_name


def _multiply_columns(a: Any, b: Any) -> Any:
    """Multiply two boolean columns as booleans, and others in float64 to avoid integer overflow."""
    is_boolean = a.dtype == bool and np.asarray(b).dtype == bool
    return np.multiply(a, b, dtype=bool if is_boolean else float)
