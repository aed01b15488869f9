"""One column of a user's table, from whatever holds it to a NumPy array."""

import decimal
import numbers
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlik.cores import across_cores
from jaxlik.errors import InputError
from jaxlik.inputs.layout import is_pandas

_LARGE_BYTES = 2**24
_NUMBER_TYPES = (numbers.Real, decimal.Decimal, np.bool_)
WIDEST_TYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64}


class Column(NamedTuple):
    """A column's values and which of its rows are missing, if any are.

    The values are bool, int64 or float64, or objects if the column does not hold numbers. Missing
    cells hold a stand-in, so that a column of whole numbers with gaps stays whole. A categorical
    column holds codes, which are positions in `categories`.
    """

    values: np.ndarray
    missing: np.ndarray | None = None
    categories: Any = None

    @property
    def is_text(self) -> bool:
        return self.values.dtype == object


def as_frame(value: Any) -> Any:
    """A pandas frame itself, a polars or Arrow frame through narwhals, or None."""
    if is_pandas(value):
        return value if value.ndim == 2 else None
    if isinstance(value, np.ndarray | jax.Array | dict | tuple | list | numbers.Number):
        return None
    import narwhals.stable.v2 as nw

    frame = nw.from_native(value, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        return frame.collect()
    return frame if isinstance(frame, nw.DataFrame) else None


def read_column(value: Any, name: str) -> Column:
    """Convert an array, a list, a series or a frame (as a matrix). It may share their memory."""
    if (frame := as_frame(value)) is not None:
        return _from_frame(frame, name)
    if is_pandas(value):
        return _from_pandas(value, name)
    if type(value).__module__.startswith("scipy.sparse"):
        raise InputError(f"There is a sparse matrix in {name}. Make it dense with .toarray().")
    if isinstance(value, np.ma.MaskedArray):
        return _with_gaps(value.data, np.ma.getmaskarray(value), name)
    if not isinstance(value, np.ndarray | jax.Array | list | tuple | range | numbers.Number):
        import narwhals.stable.v2 as nw
        import pandas as pd

        if isinstance(value, pd.api.extensions.ExtensionArray | pd.Index):
            return _from_pandas(pd.Series(value), name)
        if type(value).__module__.startswith("pyarrow") and not hasattr(value, "chunks"):
            import pyarrow

            value = pyarrow.chunked_array([value])
        series = nw.from_native(value, series_only=True, pass_through=True)
        if isinstance(series, nw.Series):
            return _from_narwhals(series, name)
    try:
        values = np.asarray(value)
    except ValueError as error:
        raise InputError(
            f"The rows of {name} differ in length. Pad them to one length, or use "
            "jl.Samples(x, y) for independent samples."
        ) from error
    return _from_numpy(values, name)


def _from_frame(frame: Any, name: str) -> Column:
    if is_pandas(frame):
        if all(dtype == np.float64 for dtype in frame.dtypes):
            return _from_numpy(frame.to_numpy(), name)
        series = [column for _, column in frame.items()]
    else:
        series = list(frame.iter_columns())
    matrix = np.empty(frame.shape)
    missing = np.zeros(len(frame), dtype=bool)
    for position, each in enumerate(series):
        column = read_column(each, name)
        if column.is_text:
            return Column(np.array([f"{each.name}={x}" for x in column.values], dtype=object))
        matrix[:, position] = column.values
        if column.missing is not None:
            missing |= column.missing
    return Column(matrix, missing if missing.any() else None)


def _from_pandas(series: Any, name: str) -> Column:
    if isinstance(series.dtype, np.dtype):
        return _from_numpy(series.to_numpy(), name)
    if series.dtype == "category":
        codes = series.cat.codes.to_numpy()
        return _with_gaps(codes, codes < 0, name)._replace(categories=series.cat.categories)
    gaps = series.isna().to_numpy()
    return _spread(np.asarray(series[~gaps].to_numpy()), gaps, name)


def _from_narwhals(series: Any, name: str) -> Column:
    import narwhals.stable.v2 as nw

    gaps = series.is_null().to_numpy()
    present = series.drop_nulls()
    if series.dtype not in (nw.Categorical, nw.Enum):
        nested = series.dtype == nw.List
        return _spread(np.array(present.to_list()) if nested else present.to_numpy(), gaps, name)
    labels = present.to_list()
    # A polars Categorical declares no order, so take the one that pandas would: sorted.
    declared = series.dtype == nw.Enum or series.implementation.is_pyarrow()
    categories = series.cat.get_categories().to_list() if declared else sorted(set(labels))
    codes = {label: code for code, label in enumerate(categories)}
    column = _spread(np.array([codes[label] for label in labels], dtype=int), gaps, name)
    return column._replace(categories=categories)


def _from_numpy(values: np.ndarray, name: str) -> Column:
    kind = values.dtype.kind
    if kind in WIDEST_TYPES:
        if kind == "u" and values.size and values.max() > np.iinfo(np.int64).max:
            kind = "f"
        values = values.astype(WIDEST_TYPES[kind], copy=False)
        # The minimum is NaN if any cell is, and needs no array of flags.
        if kind == "f" and values.size and np.isnan(values.min()):
            return _with_gaps(values, np.isnan(values), name)
        return Column(values)
    import pandas as pd

    gaps = np.asarray(pd.isna(values))
    if gaps.any():
        return _with_gaps(values, gaps, name)
    if kind == "O" and all(isinstance(cell, _NUMBER_TYPES) for cell in values.flat):
        numeric = np.array(values.tolist())
        return _from_numpy(numeric.astype(float) if numeric.dtype == object else numeric, name)
    return Column(values.astype(str if kind in "mM" else object).astype(object))


def _spread(present: np.ndarray, gaps: np.ndarray, name: str) -> Column:
    """A column from the values that are present and the rows that they skip."""
    if not gaps.any():
        return _from_numpy(present, name)
    values = np.zeros((len(gaps), *present.shape[1:]), dtype=present.dtype)
    values[~gaps] = present
    return _with_gaps(values, np.broadcast_to(gaps, values.shape[::-1]).T, name)


def _with_gaps(values: np.ndarray, gaps: np.ndarray, name: str) -> Column:
    if not gaps.any():
        return _from_numpy(values, name)
    missing = np.asarray(gaps.any(axis=tuple(range(1, gaps.ndim))))
    if gaps.all():
        return Column(np.zeros(values.shape), missing)
    filled = values.copy()
    filled[gaps] = values[~gaps][0]
    column = _from_numpy(filled, name)
    return Column(column.values, missing if column.missing is None else missing | column.missing)


def private_copy(values: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    """A read-only copy of the given rows, aligned so that JAX can use it without another copy."""
    shape = values.shape if rows is None else (len(rows), *values.shape[1:])
    if rows is None and values.nbytes < 1 << 16:
        copy = np.array(values, order="C")
    else:
        size = int(np.prod(shape)) * values.itemsize
        if size >= _LARGE_BYTES:  # JAX lets go of an earlier fit's copy only at its next call
            jax.device_put(0.0)
        buffer = np.empty(size + 64, dtype=np.uint8)
        skip = -buffer.ctypes.data % 64
        copy = buffer[skip : skip + size].view(values.dtype).reshape(shape)
        if rows is not None:
            np.take(values, rows, axis=0, out=copy, mode="clip")
        elif size < _LARGE_BYTES:
            copy[...] = values
        else:
            across_cores(np.copyto, np.array_split(copy, 16), np.array_split(values, 16))
    copy.flags.writeable = False
    return copy
