"""Building the tables that responses are drawn from."""

from collections.abc import Iterator

import numpy as np

from jaxlik.errors import InputError
from jaxlik.likelihood.problem import Problem
from jaxlik.likelihood.response.density import Density
from jaxlik.likelihood.response.draws import ALIAS_BITS, Steps, Tables
from jaxlik.likelihood.response.integration import Integral, integrals, refusal
from jaxlik.likelihood.response.likeness import likenesses
from jaxlik.likelihood.response.pieces import atoms, real_cells, whole_cells, widened
from jaxlik.likelihood.response.rows import Responses, Rows, per_row

MOST_BYTES = 2**30
_MOST_STEPS = 8
_MOST_PADDED = 2**20
_MOST_ATOMS, _ATOMS_A_ROW = 2**21, 192
_FULL = 2 ** (64 - ALIAS_BITS)


def alias_tables(table: np.ndarray, mass: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's threshold, out of `_FULL`, and its alias. `table` numbers the cells' tables.

    Cells with too little mass draw in turn on those with too much. In whole numbers each table
    balances exactly, so running totals pair up the cells of all tables at once.
    """
    count = np.bincount(table)
    units = np.round(mass / np.bincount(table, mass)[table] * count[table] * _FULL).astype(np.int64)
    starts = np.flatnonzero(np.diff(table, prepend=-1))
    largest = np.flatnonzero(
        units == np.repeat(np.maximum.reduceat(units, starts), count[count > 0])
    )
    largest = largest[np.searchsorted(largest, starts)]
    units[largest] -= np.add.reduceat(units - _FULL, starts)
    light, heavy = np.flatnonzero(units < _FULL), np.flatnonzero(units >= _FULL)
    lack, spare = np.append(0, np.cumsum(_FULL - units[light])), np.cumsum(units[heavy] - _FULL)
    alias = np.empty(len(units), np.int64)
    alias[light] = heavy[np.searchsorted(spare, lack[:-1], side="right")]
    overdrawn = lack[np.searchsorted(lack, spare)] - spare
    alias[heavy] = np.where(overdrawn > 0, np.roll(heavy, -1), heavy)
    units[heavy] = (_FULL - overdrawn) % _FULL
    return units, alias


def _steps(results: Iterator[Integral], group: np.ndarray, size: int) -> Steps:
    low, masses = map(np.concatenate, zip(*((x.lines.low, x.panels) for x in results), strict=True))
    # Each threshold comes from the mass above it, so that a value of no mass is never drawn.
    above = np.cumsum(masses[:, size - 1 :: -1], axis=1)[:, ::-1]
    words = np.minimum(above[:, 1:] / above[:, :1] * 2.0**64, 2.0**64 - 2**11).astype(np.uint64)
    return Steps(low[group].astype(np.int64), np.ascontiguousarray(~words[group].T))


def _tables(results: Iterator[Integral], group: np.ndarray, n_rows: int) -> Tables:
    first, count = np.zeros(n_rows, np.int32), np.zeros(n_rows, np.int32)
    placing, aliases, shapes, slots = np.zeros((4, n_rows)), [], [], []
    n_cells, n_done, width = 0, 0, 1
    for rows, lines, _, _, panels, postponed in results:
        model = np.arange(len(rows))
        if isinstance(panels, np.ndarray):
            cells = atoms(np.arange(len(panels)), lines.low, panels)
        elif lines.discrete:
            cells = whole_cells(lines, panels, len(rows) * max(_MOST_ATOMS / n_rows, _ATOMS_A_ROW))
        else:
            copied, shift, stretch = likenesses(lines, panels)
            cells = real_cells(panels[copied[panels.line] == panels.line])
            # XLA reads the smallest floats as zero, and a square should not be zero either.
            least = np.maximum(np.nextafter(lines.low, np.inf), lines.low + 1e-300)
            greatest = np.minimum(np.nextafter(lines.high, -np.inf), lines.high - 1e-300)
            placing[:, rows[lines.owner]] = shift, stretch, least, greatest
            model[lines.owner] = lines.owner[copied]
        if not len(cells.line):
            continue
        cells = cells[np.argsort(cells.line, kind="stable")]
        table = lines.owner[cells.line]
        sizes = np.bincount(table, minlength=len(rows))
        first[rows], count[rows] = (n_cells + np.cumsum(sizes) - sizes)[model], sizes[model]
        threshold, alias = alias_tables(table, cells.mass)
        aliases.append(
            threshold.astype(np.uint64) << ALIAS_BITS | (alias + n_cells).astype(np.uint64)
        )
        shapes.append(cells.shape)
        slots += [lines.slots[cells.line]] if lines.slots.shape[1] > 1 else []
        n_cells, n_done = n_cells + len(table), n_done + np.sum(~postponed)
        width = max(width, cells.shape.shape[1])
        needed = 8 * (1 + width + bool(slots) * lines.slots.shape[1]) * n_cells * n_rows / n_done
        if needed > MOST_BYTES:
            raise InputError(
                f"Simulating {n_rows:,} rows that each have their own distribution would take "
                f"about {needed / 2**30:.1f} GiB of tables; the limit is {MOST_BYTES >> 30} GiB. "
                "Give the model a simulator= as well as its response=."
            )
    shape = np.concatenate(shapes if width == 1 else [widened(shape) for shape in shapes])
    index = first[group], count[group], np.concatenate(aliases)
    others = np.concatenate(slots) if slots else None
    if not lines.discrete:
        return Tables(*index, shape, others, placing[:, group].copy(order="C"))
    if width == 1 and np.isin(np.flatnonzero(np.diff(shape[:, 0]) != 1) + 1, first).all():
        return Tables(*index, shape[:, :0], others, (shape[first, 0] - first)[group])
    return Tables(*index, shape, others, None)


def _padded(tables: Tables) -> Tables:
    """Small tables at a round length, so that the fits of a study share their compiled draws."""
    cells = len(tables.aliases)
    if cells > _MOST_PADDED:
        return tables
    rows = np.arange(max(1024, 1 << (cells - 1).bit_length())).clip(max=cells - 1)
    slots = None if tables.slots is None else tables.slots[rows]
    return tables._replace(aliases=tables.aliases[rows], shape=tables.shape[rows], slots=slots)


def tabulate(
    problem: Problem, responses: Responses, theta: np.ndarray, group: np.ndarray
) -> tuple[Steps | Tables, int]:
    """Tables for rows that belong to these groups, and the slot that they are along."""
    columns, numbers = per_row(problem.table.columns, problem.table.n_rows), responses.first
    rows = Rows(np.broadcast_to(theta, (len(numbers), len(theta))), [c[numbers] for c in columns])

    def results() -> Iterator[Integral]:
        for integral in integrals(responses, Density(responses.graph, responses.positions), rows):
            if integral.failed.any():
                raise refusal(problem, integral, numbers)
            yield integral

    slot, sizes, _ = responses.plan(rows.columns)
    with np.errstate(all="ignore"):
        if len(sizes) == 1 and sizes[0] <= _MOST_STEPS:
            return _steps(results(), group, int(sizes[0])), slot
        return _padded(_tables(results(), group, len(numbers))), slot
