"""Runs the independent parts of a compiled function on a core each.

XLA runs one loop at a time on a CPU, and its threads slow small networks down. So a function marks its parts with
`in_parallel`, and its traced program is cut at the marks into stages, which are compiled apart and run from threads.
The stages are the same on any number of cores. Under a plain `jax.jit` the parts just run in turn.
"""

import itertools
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tether.compiling import cached, numerics
from tether.machine import own_cores

Eqn = Any

_MARK = "side_by_side"
_UNDIVIDED = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


def in_parallel(parts: Iterable[Callable[[], Any]]) -> list[Any]:
    """Their results. They get a core each, unless this is inside any loop but a `jax.lax.scan` over no array."""

    def marked(part: Callable[[], Any]) -> Any:
        def call() -> Any:
            return part()

        call.__name__ = _MARK
        return jax.jit(call)()

    return list(map(marked, parts))


def _is_part(eqn: Eqn) -> bool:
    return eqn.params.get("name") == _MARK


def _is_loop(eqn: Eqn) -> bool:
    if eqn.primitive.name != "scan":
        return False
    body = eqn.params["jaxpr"]
    over_no_array = all(x.aval.shape == inner.shape for x, inner in zip(eqn.invars, body.in_avals, strict=True))
    return over_no_array and any(_is_part(x) or _is_loop(x) for x in body.eqns)


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, core.Literal)))


def _read(eqns: Sequence[Eqn]) -> list[Any]:
    """What they take from elsewhere."""
    made = {x for eqn in eqns for x in eqn.outvars}
    return [x for x in _variables(x for eqn in eqns for x in eqn.invars) if x not in made]


class _Piece:
    """Equations that are compiled together. It may write over any input that is `spare`."""

    def __init__(self, whole: Any, eqns: list[Any], outputs: list[Any], spare: Collection[Any] = ()) -> None:
        made = {x for eqn in eqns for x in eqn.outvars}
        self.inputs, self.outputs = [x for x in _variables([*_read(eqns), *outputs]) if x not in made], outputs
        unnamed = whole.debug_info._replace(arg_names=None, result_paths=None)
        jaxpr = core.Jaxpr([], self.inputs, outputs, eqns, debug_info=unnamed)
        forms, donated = [(x.aval.shape, x.aval.dtype) for x in outputs], []
        for place, x in enumerate(self.inputs):
            if x in spare and (form := (x.aval.shape, x.aval.dtype)) in forms:
                forms.remove(form)
                donated.append(place)

        def stage(*arrays: Any) -> list[Any]:
            return jax.core.eval_jaxpr(jaxpr, [], *arrays)

        self._jitted = jax.jit(stage, donate_argnums=donated, keep_unused=True)
        self.executable: Any = None

    def lowered(self, on: Any) -> Any:
        avals = (x.aval for x in self.inputs)
        return self._jitted.lower(*(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on) for x in avals))

    def __call__(self, known: dict[Any, Any]) -> list[Any]:
        return self.executable(*[known[x] for x in self.inputs])


class _Group:
    """Pieces that need nothing of each other."""

    def __init__(self, pieces: list[_Piece]) -> None:
        self.pieces, self.outputs = pieces, [x for piece in pieces for x in piece.outputs]

    def run(self, known: dict[Any, Any], helpers: ThreadPoolExecutor | None) -> list[Any]:
        if not helpers or len(self.pieces) == 1:
            return [array for piece in self.pieces for array in piece(known)]

        def finished(piece: _Piece) -> list[Any]:
            arrays = piece(known)
            jax.block_until_ready(arrays[:1])
            return arrays

        others = [helpers.submit(finished, piece) for piece in self.pieces[1:]]
        return [*finished(self.pieces[0]), *(array for other in others for array in other.result())]


class _Loop:
    """A scan over no array, stepped from here. Its inputs end with what it carries, and its outputs begin with that."""

    def __init__(self, eqn: Eqn) -> None:
        self._eqn, self._body, self.outputs = eqn, _Program(body := eqn.params["jaxpr"]), eqn.outvars
        self._carried = sum(x.aval.ndim == inner.ndim for x, inner in zip(eqn.outvars, body.out_avals, strict=True))
        self.pieces = self._body.pieces

    def run(self, known: dict[Any, Any], helpers: ThreadPoolExecutor | None) -> list[Any]:
        inputs = [np.asarray(x.val, x.aval.dtype) if hasattr(x, "val") else known[x] for x in self._eqn.invars]
        fixed, carry, rows = inputs[: len(inputs) - self._carried], inputs[len(inputs) - self._carried :], []
        for _ in range(self._eqn.params["length"]):
            outputs = self._body.run([*fixed, *carry], helpers)
            carry = outputs[: self._carried]
            rows.append(outputs[self._carried :])
        return [*carry, *map(np.array, zip(*rows, strict=True))]


class _Program:
    """A traced function as stages. Each of its results is an array of its own, as a compiled call's are."""

    def __init__(self, traced: Any, donated: Collection[int] = ()) -> None:
        self._jaxpr = jaxpr = traced.jaxpr
        self._constants = dict(zip(jaxpr.constvars, traced.consts, strict=True))
        *runs, last = _runs(jaxpr.eqns)
        spare, self._stages = {jaxpr.invars[place] for place in donated}, list[_Group | _Loop]()
        for place, eqns in enumerate(runs):
            later = {*_read([*itertools.chain(*runs[place + 1 :]), *last]), *_variables(jaxpr.outvars)}
            groups = [[eqn] for eqn in eqns] if _is_part(eqns[0]) else [eqns]
            if _is_loop(eqns[0]):
                self._stages.append(_Loop(eqns[0]))
                continue
            kept = [[x for eqn in group for x in eqn.outvars if x in later] for group in groups]
            free = spare - later if len(groups) == 1 else ()
            self._stages.append(_Group([_Piece(jaxpr, *each, free) for each in zip(groups, kept, strict=True)]))
        # A result that is ready, and that nothing else holds, need not pass through the last piece.
        ready, self._direct = spare | {x for stage in self._stages for x in stage.outputs}, dict[Any, int]()
        for place, x in enumerate(jaxpr.outvars):
            if not isinstance(x, core.Literal) and x in ready:
                self._direct.setdefault(x, place)
        rest = [x for place, x in enumerate(jaxpr.outvars) if place not in self._direct.values()]
        self._last = _Piece(jaxpr, last, rest, spare - self._direct.keys())
        self.pieces: list[_Piece] = [*(piece for stage in self._stages for piece in stage.pieces), self._last]

    def run(self, inputs: Sequence[Any], helpers: ThreadPoolExecutor | None) -> list[Any]:
        known = self._constants | dict(zip(self._jaxpr.invars, inputs, strict=True))
        for stage in self._stages:
            known.update(zip(stage.outputs, stage.run(known, helpers), strict=True))
        results = list(self._last(known))
        for x, place in self._direct.items():
            results.insert(place, known[x])
        return results


def _runs(eqns: Sequence[Eqn]) -> list[list[Eqn]]:
    """Each is one loop, some independent parts, or plain equations. The last is plain, and may be empty."""
    runs: list[list[Eqn]] = []
    for eqn in eqns:
        joins = runs and not (_is_loop(eqn) or _is_loop(runs[-1][0])) and _is_part(eqn) == _is_part(runs[-1][0])
        if joins and not (_is_part(eqn) and {x for each in runs[-1] for x in each.outvars} & {*_read([eqn])}):
            runs[-1].append(eqn)
        else:
            runs.append([eqn])
    return runs if runs and not (_is_part(runs[-1][0]) or _is_loop(runs[-1][0])) else [*runs, []]


class ParallelUpdate:
    """`function`, compiled for arguments like `example` on one CPU device. It may write over the first of them.

    Where the work is `small`, XLA does not divide single operations among cores.
    """

    def __init__(self, function: Callable[..., Any], example: tuple[Any, ...], on: Any, small: bool) -> None:
        cores = own_cores()
        self._helpers = ThreadPoolExecutor(cores - 1, "tether stage") if cores > 1 else None
        with numerics():
            traced, shapes = jax.make_jaxpr(function, return_shape=True)(*example)
            self._program = _Program(traced, range(len(jax.tree.leaves(example[0]))))
            self._results, options = jax.tree.structure(shapes), _UNDIVIDED if small else {}
            cached(lambda: _compile(self._program.pieces, on, options, cores))

    def memory_analysis(self) -> Any:
        """The most that any piece needs of each kind."""
        needs = [piece.executable.memory_analysis() for piece in self._program.pieces]
        kinds = [f"{kind}_size_in_bytes" for kind in ("temp", "argument", "alias")]
        return types.SimpleNamespace(**{kind: max(getattr(x, kind, 0) for x in needs) for kind in kinds})

    def __call__(self, *arguments: Any) -> Any:
        return jax.tree.unflatten(self._results, self._program.run(jax.tree.leaves(arguments), self._helpers))


def _compile(pieces: list[_Piece], on: Any, options: dict[str, str], cores: int) -> None:
    """Several at once, while the next is lowered. Twins, such as two critics, share their code."""
    with ThreadPoolExecutor(cores) as compilers:
        by_text: dict[str, Future] = {}
        compiling = []
        for piece in pieces:
            lowered = piece.lowered(on)
            text = lowered.as_text()
            by_text[text] = by_text.get(text) or compilers.submit(lowered.compile, options)
            compiling.append(by_text[text])
    for piece, future in zip(pieces, compiling, strict=True):
        piece.executable = future.result()
