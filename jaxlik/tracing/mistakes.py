"""Turning JAX's tracing errors into messages that say what to change."""

import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from jax import errors

from jaxlik.errors import InputError
from jaxlik.inputs.source import Text
from jaxlik.tracing.identity import PACKAGE, lies_in

_BY_POSITION = "Arrays arrive without their labels, so index by position, as in params['beta'][1]"
_ADVICE: tuple[tuple[type[Exception], str], ...] = (
    (
        errors.TracerArrayConversionError,
        "passes parameters or data to NumPy, SciPy or pandas, or indexes a NumPy array with them. "
        "JAX cannot follow that: use jax.numpy (jnp) and jax.scipy, and jnp.asarray(array)[index]",
    ),
    (
        errors.TracerBoolConversionError,
        "uses a Python `if`, `and`, `or`, `max` or `min` on parameters or data. JAX cannot follow "
        "that: use jnp.where(condition, a, b), &, |, jnp.maximum or jnp.minimum",
    ),
    (
        errors.NonConcreteBooleanIndexError,
        "selects with a boolean mask, whose size JAX cannot know. Use jnp.where(mask, x, 0) or "
        "jnp.mean(x, where=mask); to use a boolean column as an index, add .astype(int)",
    ),
    (
        errors.TracerIntegerConversionError,
        "uses parameters or data as a Python integer, as in range() or a list index. Index a "
        "jnp array instead, and loop with jax.lax.scan",
    ),
    (
        errors.ConcretizationTypeError,
        "needs a plain number from parameters or data, as float(), int(), the math module, "
        "jnp.unique and array sizes do. Use jax.numpy (jnp), and work out sizes beforehand",
    ),
)


def _location(error: BaseException) -> str:
    """The innermost line of the user's own code."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        is_library = "site-packages" in frame.filename or frame.filename.endswith("contextlib.py")
        if not is_library and not lies_in(frame.filename, PACKAGE):
            line = f": {frame.line}" if frame.line else ""
            return f"\n  at line {frame.lineno} of {Path(frame.filename).name}{line}"
    return ""


@contextmanager
def explained(role: str, texts: Sequence[Text] = ()) -> Iterator[None]:
    """Report a failure of the user's function as an InputError.

    Args:
        role: How to refer to the function.
        texts: The text columns that it has been handed.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if texts and "Text" in str(error):
            raise texts[-1].error from error
        detail = str(error).strip().split("\n")[0]
        advice = f"failed with {type(error).__name__}: {detail}"
        if isinstance(error, KeyError):
            advice += ". If that is a parameter, give it a start value"
            if re.search(r"\w\[.+\]", detail):
                advice = f"asks for {detail}, which is a flat name. {_BY_POSITION}"
        elif "does not support string indexing" in detail:
            advice += f". {_BY_POSITION}"
        elif "has no attribute" in detail and re.search("Tracer|'dict'", detail):
            advice += ". It receives dicts of JAX arrays, as in params['a'] * data['x'], not pandas"
        elif "Indexer must have integer" in detail:
            advice += ". Store a column that is used as an index as integers or as a Categorical"
        advice = next((text for kind, text in _ADVICE if isinstance(error, kind)), advice)
        raise InputError(f"{role} {advice.rstrip('.')}.{_location(error)}") from error
