"""Each row's mass and E[ss'], refined until the error is negligible and the mass is found.

That the mass must be 1 is what makes this safe: a peak that the panels miss shows up as a deficit,
and is then searched for.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxlik.errors import InputError
from jaxlik.inputs.checks import listing
from jaxlik.likelihood.problem import Problem
from jaxlik.likelihood.response import refinement
from jaxlik.likelihood.response.density import Density, Lines
from jaxlik.likelihood.response.panels import Measured, Panels, measure, outer, read
from jaxlik.likelihood.response.rows import Responses, Rows
from jaxlik.likelihood.response.rules import NODES

MASS_TOLERANCE = 1e-6
_AIM, _MOST_ERROR = 1e-9, 5e-7
_MOST_BIAS = 0.01
_MOST_ROUNDS = 200
_BRIEF_SEARCH, _MOST_PANELS_IN_LINE = 2**7, 2**11
_MOST_CELLS = 2**23
_LINES_AT_ONCE = 2**11


class Integral(NamedTuple):
    """The result for some rows.

    Attributes:
        rows: Their positions among the rows that were asked for.
        moments: The expected outer product of (1, score).
        error: An estimate of its largest relative error.
        panels: The lines' final panels; for a small finite domain, all their probabilities.
        postponed: Rows that were dropped to make room for others, and have no result.
    """

    rows: np.ndarray
    lines: Lines
    moments: np.ndarray
    error: np.ndarray
    panels: Measured | np.ndarray
    postponed: np.ndarray

    @property
    def mass(self) -> np.ndarray:
        return self.moments[:, 0, 0]

    @property
    def failed(self) -> np.ndarray:
        sound = (np.abs(self.mass - 1) <= MASS_TOLERANCE) & (self.error <= _MOST_ERROR)
        return ~sound & ~self.postponed


def sum_by(group: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """The sum of the values in each of `count` groups."""
    size = math.prod(values.shape[1:])
    cells = (group[:, None] * size + np.arange(size)).ravel()
    sums = np.bincount(cells, values.ravel(), count * size)
    return sums.reshape(count, *values.shape[1:])


def integrals(
    responses: Responses,
    density: Density,
    rows: Rows,
    wanted: Callable[[np.ndarray], np.ndarray] = lambda numbers: numbers,
) -> Iterator[Integral]:
    """Integrate every row, a bounded number at a time. `wanted` may strike rows off as it goes."""
    reach, plan = 1, responses.plan(rows.columns)
    size, n_lines = plan.sizes[plan.slot], int(np.prod(np.delete(plan.sizes, plan.slot)))
    room = _MOST_CELLS // (2 * (density.n_scores + 1) ** 2 + 4 * NODES)
    step = max(1, (room // 4 if size <= NODES else min(_LINES_AT_ONCE, room // 16)) // n_lines)
    for first in range(0, len(rows.theta), step):
        waiting = np.arange(first, min(first + step, len(rows.theta)))
        while len(waiting := wanted(waiting)):
            lines = responses.lines(density, rows.take(waiting), plan)
            found = _enumerated(lines, int(size)) if size <= NODES else _refined(lines, room)
            integral = Integral(waiting, lines, *found)
            if plan.cut.any() and _is_cut_short(integral, plan.cut):
                plan = responses.plan(rows.columns, reach := 2 * reach)
                continue
            yield integral
            waiting = waiting[integral.postponed]


def _is_cut_short(integral: Integral, cut: np.ndarray) -> bool:
    """Whether the last two values of any count that was cut off still matter."""
    lines, panels, count = integral.lines, integral.panels, len(integral.rows)
    assert isinstance(panels, Measured)
    last = np.maximum.reduceat(lines.slots, np.searchsorted(lines.owner, np.arange(count)))
    is_last = (lines.slots >= last[lines.owner] - 1)[:, cut].any(axis=1)[panels.line]
    ends = sum_by(lines.owner[panels.line[is_last]], panels.moments[is_last], count)
    matters = np.diagonal(ends > _AIM * integral.moments, axis1=1, axis2=2)
    return bool((matters.any(axis=1) & (integral.mass <= 1 + MASS_TOLERANCE)).any())


def _enumerated(lines: Lines, size: int) -> tuple[np.ndarray, ...]:
    y = lines.low[:, None] + np.arange(1 << (max(size, 2) - 1).bit_length())
    _, mass, factors, blind = read(lines, np.arange(len(y)), y)
    moments, error, count = outer(factors, mass), blind.sum(axis=1), len(lines.theta)
    if lines.slots.shape[1] > 1:
        moments, error = sum_by(lines.owner, moments, count), sum_by(lines.owner, error, count)
    return moments, error, mass, np.zeros(count, bool)


def _hides_peak(log_density: np.ndarray) -> np.ndarray:
    """Which panels have a local maximum that their nodes are too far apart to measure."""
    before, after = -np.diff(log_density)[:, :-1], np.diff(log_density)[:, 1:]
    is_sharp = (np.maximum(before, after) < 0) & (np.minimum(before, after) < -3)
    return np.asarray(is_sharp.any(axis=1))


def _refined(lines: Lines, room: int) -> tuple[np.ndarray, np.ndarray, Measured, np.ndarray]:
    """Moments, errors, panels and the rows postponed. Rows leave the loop as they finish."""
    count, panels = len(lines.theta), refinement.first_panels(lines)
    n_lines = np.bincount(lines.owner, minlength=count)
    moments, errors = np.zeros((count, *panels.moments.shape[1:])), np.zeros(count)
    postponed, finished = np.zeros(count, bool), []
    for rounds_left in reversed(range(_MOST_ROUNDS)):
        active, row = np.unique(lines.owner[panels.line], return_inverse=True)
        is_open = panels.open != 0
        totals = sum_by(row, panels.moments + panels.rest * is_open[:, None, None], len(active))
        sizes = np.abs(np.diagonal(totals, axis1=1, axis2=2)) + np.finfo(float).tiny
        scale = np.hstack([np.sqrt(sizes) * np.sqrt(sizes[:, :1]), sizes[:, 1:]])[row]
        inner = (panels.error / scale).max(axis=1)
        outer_error = np.where(is_open, (panels.rest_error / scale).max(axis=1), 0.0)
        error, n_panels = np.bincount(row, inner + outer_error), np.bincount(row)
        # A mass too small to miss may hold most of the information. The mean score shows it.
        deficit = 1 - totals[:, 0, 0]
        bias = (totals[:, 0] ** 2 / sizes)[:, 1:].max(axis=1, initial=0.0) ** 0.5
        is_biased = (deficit > _AIM + error) & (deficit <= MASS_TOLERANCE) & (bias > _MOST_BIAS)
        moments[active], errors[active] = totals, np.where(is_biased, bias, error)

        # Rounding in the likelihood itself sets a floor, so the aim eases as the panels multiply.
        effort = n_panels / n_lines[active]
        aim = np.minimum(_AIM * (1 + (effort / 16) ** 2), _MOST_ERROR)
        share = np.where(error > aim, aim / n_panels, np.inf)[row]
        can_divide = refinement.can_divide(lines, panels)
        can_extend = refinement.can_extend(lines, panels, outer_error > _MOST_ERROR / 2)
        divide, extend = can_divide & (inner > share), can_extend & (outer_error > share)
        short = lost = (deficit > _AIM + error)[row] & ~_any_by(row, divide | extend)
        if short.any():
            divide |= short & can_divide & _hides_peak(panels.log_density)
            rising = panels.log_density[:, -1] > panels.log_density[:, -2]
            extend |= short & can_extend & rising & (panels.open > 0)
            is_grave = (deficit > MASS_TOLERANCE) | is_biased
            if not lines.density.n_scores:  # nothing tells a rounded constant from a lost peak
                is_grave |= (deficit > 50 * _AIM) & (effort < _BRIEF_SEARCH)
            lost = short & is_grave[row] & ~_any_by(row, divide | extend)
            divide, extend = divide | lost & can_divide, extend | lost & can_extend

        going = _any_by(row, divide | extend) & (effort < _MOST_PANELS_IN_LINE)[row]
        going &= np.isfinite(totals).all(axis=(1, 2))[row] & (rounds_left > 0)
        finished.append(panels[~going])
        load = np.cumsum(np.bincount(row, going))
        crowded = (load > max(room // 2, load[np.argmax(load > 0)]))[row] & going
        postponed[active[row[crowded]]] = True
        going &= ~crowded
        if not going.any():
            break
        divide, extend = divide & going, extend & going
        following = refinement.extended(lines, panels.bare(extend))
        panels.open[extend] = 0
        pieces = refinement.divided(
            lines, panels.bare(divide), panels.log_density[divide], lost[divide]
        )
        new = measure(lines, Panels.join(following, pieces))
        panels = Measured.join(panels[going & ~divide], new)
    return moments, errors, Measured.join(*finished), postponed


def _any_by(row: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """For each panel, whether any panel of its row is flagged."""
    return (np.bincount(row, flags) > 0)[row]


def refusal(problem: Problem, integral: Integral, numbers: np.ndarray) -> InputError:
    """The error for the first row that failed. `numbers` gives each row's place in the table."""
    k = int(np.argmax(integral.failed))
    row = problem.table.describe_rows([numbers[integral.rows[k]]])
    pairs = zip(problem.names, integral.lines.theta[k], strict=True)
    where = listing(f"{name} = {value:.6g}" for name, value in pairs)
    domains = " and ".join(repr(domain) for _, domain in problem.declared.domains)
    mass, error = integral.mass[k], integral.error[k]
    if abs(mass - 1) <= MASS_TOLERANCE or 1 - error <= mass <= 1 + error < np.inf:
        return InputError(
            f"The expectation over {domains} for {row} cannot be computed accurately at {where}: "
            f"its mass is {mass:.8g}, with a relative error of up to {error:.1g}. The information "
            "may be infinite there, as at a steep edge of the support, or the score undefined, or "
            "loglik may lose digits to rounding. Use the observed information or a simulator=."
        )
    return InputError(
        f"response= declares each term of loglik to be a whole log density, but over {domains} "
        f"{row} has mass {mass:.8g}, not 1, at {where}. Include every constant, such as "
        "-gammaln(y + 1) in a Poisson or -log(2 pi) / 2 in a normal, and check the domain. For "
        "censored data, or a density of far-apart narrow spikes, give a simulator= instead."
    )
