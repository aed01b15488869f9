"""Values of the elementary functions, as branch-free arithmetic that XLA vectorises.

XLA's CPU backend calls the scalar C library for several of these, and spends a division on each
term of its gamma functions. Derivative rules are in `elementary`. Every function takes a float32 or
float64 array; `jit` is there so that each is traced and lowered once however often a model uses it.
"""

import math

import jax
import numpy as np
from jax import Array, lax

from jaxlik.special import coefficients as fitted

SQRT_TWO_PI = math.sqrt(2 * math.pi)
STIRLING_FROM = 5
# log(2) in two parts; the first has few enough bits for its whole multiples to be exact.
LOG_TWO_HEAD, LOG_TWO_TAIL = 0.6931471803691238, 1.9082149292705877e-10
EXP_EVEN: fitted.Table = {64: (1, 5 / 44, 1 / 792, 1 / 665280)}
EXP_ODD: fitted.Table = {64: (1 / 2, 1 / 66, 1 / 15840)}

# Past these the rational functions have reached their limits, and their powers would overflow.
DIGAMMA_FAR = {32: 2e7, 64: 1e17}
NORMAL_FAR = {32: 4e3, 64: 1e9}

# Traced under `compact(True)`, exp and log are XLA's own: slower on long arrays, but far less code.
compact = jax.make_user_context(False)


def bits(x: Array) -> int:
    return 8 * x.dtype.itemsize


def like(x: Array, value: float) -> Array:
    """A scalar of the type of `x`."""
    return x.dtype.type(value)


def where(condition: Array, value: float, otherwise: Array) -> Array:
    return lax.select(condition, lax.full_like(otherwise, value), otherwise)


def polynomial(table: fitted.Table, x: Array) -> Array:
    *rest, total = (like(x, coefficient) for coefficient in table[bits(x)])
    for coefficient in reversed(rest):
        total = lax.add(lax.mul(total, x), coefficient)
    return total


@jax.jit
def exp(x: Array) -> Array:
    """2^k exp(r), with the (6, 6) Pade approximant for |r| <= log(2) / 2."""
    if bits(x) == 32 or compact.value:
        return lax.exp(x)
    x = lax.clamp(like(x, -750), x, like(x, 710))
    k = _nearest_integer(x * (1 / math.log(2)))
    r = (x - k * LOG_TWO_HEAD) - k * LOG_TWO_TAIL
    square = r * r
    even, odd = polynomial(EXP_EVEN, square), r * polynomial(EXP_ODD, square)
    # 2^k goes in as two halves, each in range. Ending on a division keeps XLA from recomputing the
    # whole function in every kernel that uses it.
    half = lax.floor(0.5 * k)
    return (even + odd) * _power_of_two(k - half) / ((even - odd) * _power_of_two(-half))


def _power_of_two(k: Array) -> Array:
    """2^k for a whole float64 k: the addition leaves the biased exponent in the lowest bits."""
    pattern = lax.bitcast_convert_type(k + (2.0**52 + 1023), np.int64)
    return lax.bitcast_convert_type(lax.shift_left(pattern, np.int64(52)), np.float64)


def _nearest_integer(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def _log_near_one(table: fitted.Table, f: Array) -> Array:
    """log(1 + f) = 2 atanh(s), arranged so that the rounding of s touches only a correction."""
    # XLA would start a new kernel at f / (f + 2), a quotient of two arrays with several consumers.
    s = f * (1 / (f + 2))
    square = s * s
    return f - s * (f - square * polynomial(table, square))


def _log(x: Array, less_one: Array | None = None) -> Array:
    """log(x) from its exponent and mantissa; `less_one` is x - 1 where that is known better."""
    integer = np.dtype(f"int{bits(x)}").type
    width = integer(np.finfo(x.dtype).nmant)
    pattern = lax.bitcast_convert_type(x, integer)
    offset = lax.sub(pattern, np.asarray(math.sqrt(0.5), x.dtype).view(integer))
    exponent = lax.shift_right_arithmetic(offset, width)
    mantissa = lax.bitcast_convert_type(lax.sub(pattern, lax.shift_left(exponent, width)), x.dtype)
    # By way of int32, because AVX2 cannot convert int64.
    power = lax.convert_element_type(lax.convert_element_type(exponent, np.int32), x.dtype)
    f = mantissa - 1
    if less_one is not None:
        f = lax.select(power == 0, less_one, f)
    value = power * math.log(2) + _log_near_one(fitted.ATANH_NARROW, f)
    edge = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return lax.select((x > 0) & (x < math.inf), value, edge)


@jax.jit
def log(x: Array) -> Array:
    return lax.log(x) if bits(x) == 32 or compact.value else _log(x)


@jax.jit
def log1p(x: Array) -> Array:
    return lax.log1p(x) if compact.value else _log(x + 1, x)


@jax.jit
def softplus_excess(x: Array) -> Array:
    """log(1 + exp(-|x|))."""
    odds = exp(-lax.abs(x))
    return lax.log1p(odds) if compact.value else _log_near_one(fitted.ATANH_WIDE, odds)


@jax.jit
def power(x: Array, y: Array) -> Array:
    size = exp(where((y == 0) | (lax.abs(x) == 1), 0, y * log(lax.abs(x))))
    whole, even = lax.floor(y) == y, lax.floor(0.5 * y) == 0.5 * y
    negative = where(whole, -1, where(x == -math.inf, 1, lax.full_like(size, math.nan)))
    return size * where(~(x < 0) | even, 1, negative)


def stirling_remainder(x: Array) -> Array:
    """What Stirling's formula leaves out of lgamma(x), for x >= STIRLING_FROM."""
    inverse = 1 / x
    return inverse * polynomial(fitted.STIRLING, inverse * inverse)


@jax.jit
def lgamma(x: Array) -> Array:
    size = lax.abs(x)
    log_size = log(size)
    below_one = size < 1
    z = lax.select(below_one, size, size - 1)
    ratio = polynomial(fitted.LGAMMA_TOP, z) / polynomial(fitted.LGAMMA_BOTTOM, z)
    small = (size - 1) * lax.select(below_one, size, size - 2) * ratio
    small = lax.select(below_one, small - log_size, small)
    remainder = stirling_remainder(size)
    large = (size - 0.5) * (log_size - 1) + (remainder + (math.log(SQRT_TWO_PI) - 0.5))
    value = lax.select(size < STIRLING_FROM, small, large)

    r = size - _nearest_integer(size)
    log_sine = log(lax.abs(r) * polynomial(fitted.SINC, r * r))
    reflected = where(r == 0, math.inf, -(log_sine + log_size + value))
    return where(size == math.inf, math.inf, lax.select(x < 0, reflected, value))


def _pi_cotangent(r: Array) -> Array:
    """pi cot(pi r) for |r| <= 1/2."""
    square = r * r
    return (1 - 4 * square) * polynomial(fitted.COTANGENT, square) / (r - r * square)


@jax.jit
def digamma_shortfall(x: Array) -> tuple[Array, Array]:
    """The top and the bottom of log(x + 1/2) - digamma(x), for x > 0."""
    near = lax.min(x, like(x, DIGAMMA_FAR[bits(x)]))
    return polynomial(fitted.DIGAMMA_TOP, near), x * polynomial(fitted.DIGAMMA_BOTTOM, near)


@jax.jit
def digamma(x: Array) -> Array:
    reflect = x < 0
    z = lax.select(reflect, 1 - x, x)
    top, bottom = digamma_shortfall(z)
    r = x - _nearest_integer(x)
    reflection = where(~reflect, 0, where(r == 0, math.nan, _pi_cotangent(r)))
    return log(z + 0.5) - top / bottom - reflection


@jax.jit
def trigamma(x: Array) -> Array:
    """Safe to differentiate: the branch that is not taken stays finite."""
    reflect = x < 0
    z = lax.select(reflect, 1 - x, x)
    t = 1 / (z + 1)
    ratio = polynomial(fitted.TRIGAMMA_TOP, t) / polynomial(fitted.TRIGAMMA_BOTTOM, t)
    value = lax.square(1 / z) + t * ratio
    cotangent = _pi_cotangent(where(~reflect, 0.5, x - _nearest_integer(x)))
    return lax.select(reflect, math.pi**2 + cotangent * cotangent - value, value)


def _normal_parts(x: Array) -> tuple[Array, Array, Array]:
    """The normal density at x, and the top and the bottom of the hazard at |x|, up to far out."""
    near = lax.min(lax.abs(x), like(x, NORMAL_FAR[bits(x)]))
    top, bottom = polynomial(fitted.HAZARD_TOP, near), polynomial(fitted.HAZARD_BOTTOM, near)
    return exp(-0.5 * x * x) * (1 / SQRT_TWO_PI), near * bottom + top, bottom


@jax.jit
def hazard_excess(x: Array) -> Array:
    """The normal hazard less x, for 0 <= x <= NORMAL_FAR. Safe to differentiate."""
    return polynomial(fitted.HAZARD_TOP, x) / polynomial(fitted.HAZARD_BOTTOM, x)


@jax.jit
def inverse_mills(x: Array) -> Array:
    """The normal density over the normal distribution function."""
    density, top, bottom = _normal_parts(x)
    left = x < 0
    ratio = lax.select(left, top, density * top) / lax.select(left, bottom, top - density * bottom)
    return lax.max(ratio, -x)


@jax.jit
def log_ndtr(x: Array) -> Array:
    density, top, bottom = _normal_parts(x)
    left = x < 0
    reciprocal = 1 / lax.select(left, bottom, top)
    ratio = lax.select(left, SQRT_TWO_PI * top, -density * bottom) * reciprocal
    logarithm = log1p(lax.select(left, ratio - 1, ratio))
    return lax.select(left, -0.5 * x * x - logarithm, logarithm)


@jax.jit
def erf(x: Array) -> Array:
    if bits(x) == 32:
        return lax.erf(x)
    density, top, bottom = _normal_parts(math.sqrt(2) * x)
    outer = 1 - 2 * density * bottom / top
    inner = x * polynomial(fitted.ERF, x * x)
    return lax.select(lax.abs(x) < 0.75, inner, lax.select(x < 0, -outer, outer))
