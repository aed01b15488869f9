"""From a function to its graph, by way of JAX's jaxpr."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

from jaxlik.random.bits import is_key
from jaxlik.stats import median
from jaxlik.tracing import rules
from jaxlik.tracing.graph import Graph, Node, digest_of

_ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor
    ge gt igamma igammac integer_pow is_finite le lgamma log log1p logistic lt max min mul ne neg
    nextafter not or polygamma pow regularized_incomplete_beta rem round rsqrt select_n sign sin
    sinh sqrt square stop_gradient sub tan tanh xor zeta""".split()  # noqa: SIM905
)
CONTROL_FLOW = ("scan", "while", "cond")
_MARK = -0.165322962780713e-02
_SPECIAL = str(Path(__file__).parents[1] / "special")
_LIBRARIES = (str(Path(jax.__file__).parent / "_src"), str(Path(__file__).parents[1]) + "/")


def capture(
    function: Callable[..., Any], types: Sequence[Any], keep: Sequence[int] | None = None
) -> Graph:
    """Trace a function of arrays, with `rules` applied and dead operations removed.

    Args:
        function: Takes one array for each of `types`, and returns an array or a tuple of them.
        types: Objects with a shape and a dtype.
        keep: The positions of the arguments that the graph takes, if it does not use them all.
    """
    # A fresh function each time, since JAX would reuse a trace made before a global changed.
    graph = _convert(jax.make_jaxpr(lambda *arrays: function(*arrays))(*types))
    graph.recipe = (capture, (function, types, None))
    return graph if keep is None else keeping(graph, keep)


def keeping(graph: Graph, keep: Sequence[int]) -> Graph:
    """A captured graph that takes only the arguments at these positions."""
    assert graph.recipe is not None
    narrowed = Graph(**vars(graph))
    narrowed.inputs = tuple(graph.inputs[position] for position in keep)
    narrowed.recipe = (capture, (*graph.recipe[1][:2], tuple(keep)))
    return _sealed(narrowed)


def _convert(closed: Any) -> Graph:
    graph = Graph()
    graph.inputs = tuple(_new_value(graph, var.aval) for var in closed.jaxpr.invars)
    graph.outputs = tuple(_inline(graph, closed, graph.inputs))
    _gather_betaln(graph)
    graph.nodes = graph.needed(graph.outputs)
    return _sealed(graph)


def _gather_betaln(graph: Graph) -> None:
    """Put a stand-in where JAX 0.10 has written out its `betaln`, which is off by up to 1e-6.

    That is `where(maximum(a, b) < 8, ...)` over a series with a telltale coefficient.
    """
    constants = graph.constants.items()
    if not (marks := {v for v, x in constants if x.dtype == float and x.size == 1 and x == _MARK}):
        return
    makers = {value: node for node in graph.nodes for value in node.outputs}
    for position, node in enumerate(graph.nodes):
        test = makers.get(node.inputs[0]) if node.op == "select_n" else None
        larger = makers.get(test.inputs[0]) if test is not None and test.op == "lt" else None
        if larger is None or larger.op != "max":
            continue
        if any(marks.intersection(n.inputs) for n in graph.needed(node.outputs, larger.inputs)):
            stand_in = rules.FUNCTIONS["_betaln"][1]
            graph.nodes[position] = Node(
                "_betaln", larger.inputs, node.outputs, {}, stand_in=stand_in, elementwise=True
            )


def _new_value(graph: Graph, aval: Any, constant: Any = None) -> int:
    graph.types.append(aval)
    if constant is not None:
        graph.constants[len(graph.types) - 1] = (
            constant if is_key(aval) else np.array(constant, aval.dtype)
        )
    return len(graph.types) - 1


def _inline(graph: Graph, closed: Any, arguments: Sequence[int]) -> list[int]:
    closed = closed if isinstance(closed, ClosedJaxpr) else ClosedJaxpr(closed, ())
    jaxpr = closed.jaxpr
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    for var, constant in zip(jaxpr.constvars, closed.consts, strict=True):
        values[var] = _new_value(graph, var.aval, constant)

    def read(var: Any) -> int:
        return _new_value(graph, var.aval, var.val) if isinstance(var, Literal) else values[var]

    for equation in jaxpr.eqns:
        inputs = tuple(map(read, equation.invars))
        node = _node(equation, inputs)
        if node is None:
            outputs = _inline(graph, equation.params["jaxpr"], inputs)
        else:
            outputs = [_new_value(graph, var.aval) for var in equation.outvars]
            graph.nodes.append(node._replace(outputs=tuple(outputs)))
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _origin(params: dict[str, Any]) -> tuple[str, str]:
    """The name and the file of the function that an operation calls."""
    called = params.get("call_jaxpr", params.get("jaxpr"))
    source = called.jaxpr.debug_info.func_src_info if isinstance(called, ClosedJaxpr) else ""
    name, _, file = source.partition(" at ")
    return name, file


def _node(equation: Any, inputs: tuple[int, ...]) -> Node | None:
    """The node for an equation, or None for a call that should be inlined."""
    op, params = equation.primitive.name, dict(equation.params)
    on_floats = all(jnp.issubdtype(var.aval.dtype, jnp.floating) for var in equation.invars)
    name, file = _origin(params) if op in ("jit", "custom_jvp_call") else ("", "")
    arity, function = rules.FUNCTIONS.get(name, (-1, None))
    if on_floats and arity == len(inputs) and file.startswith(_LIBRARIES):
        return Node(name, inputs, (), {}, stand_in=function, elementwise=True)
    if on_floats and name == "median" and file.startswith(_LIBRARIES[0]):
        shapes = [var.aval.shape for var in (*equation.invars, *equation.outvars)]
        if [len(shape) for shape in shapes] == [1, 0] and equation.invars[0].aval.dtype == float:
            return Node(name, inputs, (), {}, stand_in=median)
    if op in ("jit", "remat2"):
        return None
    if op in CONTROL_FLOW:
        params = {key: _mended(value) for key, value in params.items()}
    stand_in = rules.stand_in(op, params, len(inputs)) if on_floats else None
    is_custom = op == "custom_jvp_call"
    return Node(
        op,
        inputs,
        (),
        params,
        equation.primitive,
        stand_in,
        elementwise=op in _ELEMENTWISE or file.startswith(_SPECIAL),
        body=_convert(params["call_jaxpr"]) if is_custom else None,
        closed=op in CONTROL_FLOW
        or op.startswith("bitcast")
        or any(map(_is_code, params.values())),
    )


def _operations_within(op: str, params: dict[str, Any]) -> set[str]:
    found = {op}
    for body in jaxprs_in_params(params) if op in (*CONTROL_FLOW, "jit") else ():
        found.update(*(_operations_within(e.primitive.name, e.params) for e in body.eqns))
    return found


@lru_cache(maxsize=256)
def differentiated(graph: Graph) -> frozenset[str]:
    """The operations that depend on a graph's first input, with all those in its loops' bodies."""
    moving = graph.downstream(graph.inputs[:1])
    nodes = (node for node in graph.nodes if moving.intersection(node.inputs))
    return frozenset().union(*(_operations_within(node.op, node.params) for node in nodes))


def _is_code(param: Any) -> bool:
    return (
        isinstance(param, ClosedJaxpr | Jaxpr) or callable(param) or hasattr(param, "call_wrapped")
    )


def _mended(param: Any) -> Any:
    """A loop's or branch's body with the stand-ins applied inside it."""
    if type(param) is tuple:
        return tuple(map(_mended, param))
    if not isinstance(param, ClosedJaxpr):
        return param
    body = _convert(param)
    if not any(node.stand_in or node.op in CONTROL_FLOW for node in body.nodes):
        return param
    return jax.make_jaxpr(lambda *arrays: body(*arrays))(*param.in_avals)


def _sealed(graph: Graph) -> Graph:
    """Set the digest, which does not depend on how values happen to be numbered."""
    order = {value: position for position, value in enumerate(graph.inputs)}
    parts: list[Any] = [(graph.shape(v), str(graph.types[v].dtype)) for v in graph.inputs]
    for node in graph.nodes:
        hidden = node.closed and not _origin(node.params)[1].startswith(_LIBRARIES)
        parts += [node.op, *(graph.constants.get(v, order.get(v)) for v in node.inputs)]
        parts += [(key, _describe(graph, value, hidden)) for key, value in node.params.items()]
        order.update({value: len(order) + k for k, value in enumerate(node.outputs)})
    graph.digest = digest_of(*parts, *(graph.constants.get(v, order.get(v)) for v in graph.outputs))
    return graph


def signature(node: Node, without: Sequence[str]) -> list[Any]:
    """A node's parameters, but for some, in a form that can be compared with another's."""
    return [_describe(Graph(), p, False) for key, p in node.params.items() if key not in without]


def _describe(graph: Graph, param: Any, hidden: bool) -> Any:
    if type(param) is tuple:
        return tuple(_describe(graph, each, hidden) for each in param)
    if isinstance(param, ClosedJaxpr | Jaxpr):
        inner = _convert(param if isinstance(param, ClosedJaxpr) else ClosedJaxpr(param, ()))
        graph.token = graph.token or inner.token
        return inner.digest
    if _is_code(param):
        if hidden:
            graph.token = object()
        return None
    return re.sub(r" at 0x[0-9a-f]+", "", repr(param))
