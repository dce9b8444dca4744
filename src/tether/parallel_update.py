"""Runs the independent parts of a compiled update on a core each.

On a CPU, XLA runs one loop at a time, and its own threads slow small networks down.
So an update marks its independent parts with `in_parallel`. Its jaxpr is then cut at the marks into pieces, which are
compiled separately and run from threads. The pieces are the same on any number of cores, and so is the result.
Under a plain `jax.jit`, the parts simply run one after another.

A jaxpr is JAX's traced program. It is a list of equations, whose inputs are atoms: variables or literals.
A donated input is one whose memory the compiled code may write over.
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

Equation = Any
Variable = Any
# The arrays that have been computed so far, by their variable in the jaxpr.
Values = dict[Variable, Any]

# A marked part is a call to a jitted function of this name.
_MARK = "parallel_part"
# Small work runs fastest on one thread. LLVM's higher levels of optimisation only make it slower to compile.
_SMALL_WORK_OPTIONS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_backend_optimization_level": 1}


def in_parallel(parts: Iterable[Callable[[], Any]]) -> list[Any]:
    """Call each part, and give their results.

    The parts get a core each. Inside a loop, they do so only if the loop is a `jax.lax.scan` over no array.
    """

    def call_marked(part: Callable[[], Any]) -> Any:
        def call() -> Any:
            return part()

        call.__name__ = _MARK
        return jax.jit(call)()

    return [call_marked(part) for part in parts]


class ParallelUpdate:
    """`function`, compiled on one CPU device for arguments like `example`. It may write over its first argument.

    `on` is that device's sharding. Where the work is `small`, XLA does not divide single operations among cores.
    """

    def __init__(self, function: Callable[..., Any], example: tuple[Any, ...], on: Any, small: bool) -> None:
        cores = own_cores()
        self._threads = ThreadPoolExecutor(cores - 1, "tether update") if cores > 1 else None
        with numerics():
            traced, result_shapes = jax.make_jaxpr(function, return_shape=True)(*example)
            self._program = _SplitProgram(traced, donated=range(len(jax.tree.leaves(example[0]))))
            self._result_structure = jax.tree.structure(result_shapes)
            options = _SMALL_WORK_OPTIONS if small else {}
            cached(lambda: _compile(self._program.pieces, on, options, cores))

    def memory_analysis(self) -> Any:
        """The most memory of each kind that any piece needs, under the names that JAX gives."""
        needs = [piece.executable.memory_analysis() for piece in self._program.pieces]
        kinds = [f"{kind}_size_in_bytes" for kind in ("temp", "argument", "alias")]
        return types.SimpleNamespace(**{kind: max(getattr(need, kind, 0) for need in needs) for kind in kinds})

    def __call__(self, *arguments: Any) -> Any:
        results = self._program.run(jax.tree.leaves(arguments), self._threads)
        return jax.tree.unflatten(self._result_structure, results)


class _Piece:
    """Equations that are compiled together. They may write over any input that is `unneeded` afterwards."""

    def __init__(
        self, whole: Any, equations: list[Equation], outputs: list[Variable], unneeded: Collection[Variable] = ()
    ) -> None:
        computed = _results_of(equations)
        self.inputs = [
            variable for variable in _variables([*_inputs_of(equations), *outputs]) if variable not in computed
        ]
        self.outputs = outputs
        self.executable: Any = None
        debug_info = whole.debug_info._replace(arg_names=None, result_paths=None)
        jaxpr = core.Jaxpr([], self.inputs, outputs, equations, debug_info=debug_info)

        def piece(*arrays: Any) -> list[Any]:
            return jax.core.eval_jaxpr(jaxpr, [], *arrays)

        self._jitted = jax.jit(piece, donate_argnums=self._donatable(unneeded), keep_unused=True)

    def lowered(self, sharding: Any) -> Any:
        shapes = [jax.ShapeDtypeStruct(*_shape_and_type(variable), sharding=sharding) for variable in self.inputs]
        return self._jitted.lower(*shapes)

    def __call__(self, values: Values) -> list[Any]:
        return self.executable(*[values[variable] for variable in self.inputs])

    def _donatable(self, unneeded: Collection[Variable]) -> list[int]:
        """The positions of the unneeded inputs whose memory an output of the same shape and type can take."""
        unmatched_outputs = [_shape_and_type(variable) for variable in self.outputs]
        positions = []
        for position, variable in enumerate(self.inputs):
            if variable in unneeded and _shape_and_type(variable) in unmatched_outputs:
                unmatched_outputs.remove(_shape_and_type(variable))
                positions.append(position)
        return positions


class _IndependentPieces:
    """Pieces that need nothing from each other."""

    def __init__(self, pieces: list[_Piece]) -> None:
        self.pieces = pieces
        self.outputs = [variable for piece in pieces for variable in piece.outputs]

    def run(self, values: Values, threads: ThreadPoolExecutor | None) -> list[Any]:
        if not threads or len(self.pieces) == 1:
            return [array for piece in self.pieces for array in piece(values)]

        def run_to_end(piece: _Piece) -> list[Any]:
            arrays = piece(values)
            jax.block_until_ready(arrays[:1])
            return arrays

        others = [threads.submit(run_to_end, piece) for piece in self.pieces[1:]]
        first_results = run_to_end(self.pieces[0])
        return [*first_results, *(array for other in others for array in other.result())]


class _Loop:
    """A scan whose body has marked parts, stepped from Python. Its carry is its last inputs and first outputs."""

    def __init__(self, equation: Equation) -> None:
        body = equation.params["jaxpr"]
        self._equation = equation
        self._body = _SplitProgram(body)
        # The other outputs are stacked, and so have one more axis than the body gives them.
        outputs = zip(equation.outvars, body.out_avals, strict=True)
        self._carry_size = sum(variable.aval.ndim == inner.ndim for variable, inner in outputs)
        self.outputs = equation.outvars
        self.pieces = self._body.pieces

    def run(self, values: Values, threads: ThreadPoolExecutor | None) -> list[Any]:
        inputs = [
            np.asarray(atom.val, atom.aval.dtype) if hasattr(atom, "val") else values[atom]
            for atom in self._equation.invars
        ]
        constants = inputs[: len(inputs) - self._carry_size]
        carry = inputs[len(constants) :]
        rows = []
        for _ in range(self._equation.params["length"]):
            outputs = self._body.run([*constants, *carry], threads)
            carry = outputs[: self._carry_size]
            rows.append(outputs[self._carry_size :])
        stacked = [np.array(column) for column in zip(*rows, strict=True)]
        return [*carry, *stacked]


class _SplitProgram:
    """A jaxpr as steps that run in turn. Each result is an array of its own, as those of a compiled call are."""

    def __init__(self, traced: Any, donated: Collection[int] = ()) -> None:
        jaxpr = traced.jaxpr
        self._jaxpr = jaxpr
        self._constants = dict(zip(jaxpr.constvars, traced.consts, strict=True))
        donated_inputs = {jaxpr.invars[position] for position in donated}
        *sections, last_section = _sections(jaxpr.eqns)
        self._steps: list[_IndependentPieces | _Loop] = []
        for index, section in enumerate(sections):
            later_equations = [*itertools.chain(*sections[index + 1 :]), *last_section]
            needed_later = {*_inputs_of(later_equations), *_variables(jaxpr.outvars)}
            self._steps.append(_step_for(jaxpr, section, needed_later, donated_inputs))

        # A result that is already computed, and that nothing else holds, need not pass through the last piece.
        ready = donated_inputs | {variable for step in self._steps for variable in step.outputs}
        self._ready_results: dict[Variable, int] = {}
        for position, atom in enumerate(jaxpr.outvars):
            if not isinstance(atom, core.Literal) and atom in ready:
                self._ready_results.setdefault(atom, position)
        ready_positions = set(self._ready_results.values())
        other_results = [atom for position, atom in enumerate(jaxpr.outvars) if position not in ready_positions]
        self._last_piece = _Piece(jaxpr, last_section, other_results, donated_inputs - self._ready_results.keys())
        self.pieces: list[_Piece] = [*(piece for step in self._steps for piece in step.pieces), self._last_piece]

    def run(self, inputs: Sequence[Any], threads: ThreadPoolExecutor | None) -> list[Any]:
        values = self._constants | dict(zip(self._jaxpr.invars, inputs, strict=True))
        for step in self._steps:
            values.update(zip(step.outputs, step.run(values, threads), strict=True))
        results = list(self._last_piece(values))
        for variable, position in self._ready_results.items():
            results.insert(position, values[variable])
        return results


def _step_for(
    jaxpr: Any, section: list[Equation], needed_later: set[Variable], donated_inputs: set[Variable]
) -> _IndependentPieces | _Loop:
    if _is_loop(section[0]):
        return _Loop(section[0])
    groups = [[equation] for equation in section] if _is_part(section[0]) else [section]
    # Pieces that run at the same time may read the same input, so none of them may write over it.
    unneeded = donated_inputs - needed_later if len(groups) == 1 else set()
    pieces = []
    for equations in groups:
        outputs = [variable for equation in equations for variable in equation.outvars]
        # Parts keep every result, so that equal parts stay equal, and are compiled once.
        if not _is_part(equations[0]):
            outputs = [variable for variable in outputs if variable in needed_later]
        pieces.append(_Piece(jaxpr, equations, outputs, unneeded))
    return _IndependentPieces(pieces)


def _sections(equations: Sequence[Equation]) -> list[list[Equation]]:
    """Each section is one loop, some independent parts, or unmarked equations. The last is unmarked, or empty."""
    sections: list[list[Equation]] = []
    for equation in equations:
        if sections and _belongs_with(equation, sections[-1]):
            sections[-1].append(equation)
        else:
            sections.append([equation])
    if not sections or _is_part(sections[-1][0]) or _is_loop(sections[-1][0]):
        sections.append([])
    return sections


def _belongs_with(equation: Equation, section: list[Equation]) -> bool:
    if _is_loop(equation) or _is_loop(section[0]) or _is_part(equation) != _is_part(section[0]):
        return False
    return not _is_part(equation) or _results_of(section).isdisjoint(_inputs_of([equation]))


def _is_part(equation: Equation) -> bool:
    return equation.params.get("name") == _MARK


def _is_loop(equation: Equation) -> bool:
    """Whether it is a scan over no array, with marked parts inside."""
    if equation.primitive.name != "scan":
        return False
    body = equation.params["jaxpr"]
    inputs = zip(equation.invars, body.in_avals, strict=True)
    scans_no_array = all(atom.aval.shape == inner.shape for atom, inner in inputs)
    return scans_no_array and any(_is_part(inner) or _is_loop(inner) for inner in body.eqns)


def _variables(atoms: Iterable[Any]) -> list[Variable]:
    """Each variable once, in order, without the literals."""
    return list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, core.Literal)))


def _results_of(equations: Sequence[Equation]) -> set[Variable]:
    return {variable for equation in equations for variable in equation.outvars}


def _inputs_of(equations: Sequence[Equation]) -> list[Variable]:
    """The variables that these equations read and do not compute."""
    computed = _results_of(equations)
    read = _variables(atom for equation in equations for atom in equation.invars)
    return [variable for variable in read if variable not in computed]


def _shape_and_type(variable: Variable) -> tuple[tuple[int, ...], Any]:
    return variable.aval.shape, variable.aval.dtype


def _compile(pieces: list[_Piece], sharding: Any, options: dict[str, Any], cores: int) -> None:
    """Compile several pieces at once, while the next is lowered. Equal pieces, such as two critics, share code."""
    with ThreadPoolExecutor(cores) as compilers:
        by_text: dict[str, Future] = {}
        futures = []
        for piece in pieces:
            lowered = piece.lowered(sharding)
            text = lowered.as_text()
            if text not in by_text:
                by_text[text] = compilers.submit(lowered.compile, options)
            futures.append(by_text[text])
    for piece, future in zip(pieces, futures, strict=True):
        piece.executable = future.result()
