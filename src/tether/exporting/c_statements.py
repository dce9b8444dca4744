"""Writes a `Program` as the statements of one C function.

A chain of elementwise operations becomes one loop, and an array on the stack is used again once it is free.
"""

import collections
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tether.exporting import c_text
from tether.exporting.c_text import Table
from tether.policy.program import REDUCTIONS, Operation, Program, Vector

# A longer expression is stored in an array, and is not written into the expression that uses it.
_LONGEST_INLINED = 90
# PREFIX stands for the start of the file's identifiers.
_EXPRESSIONS = {
    "add": "({} + {})",
    "and": "({} && {})",
    "div": "({} / {})",
    "eq": "({} == {})",
    "ge": "({} >= {})",
    "gt": "({} > {})",
    "le": "({} <= {})",
    "lt": "({} < {})",
    "mul": "({} * {})",
    "ne": "({} != {})",
    "neg": "(- {})",
    "not": "(!{})",
    "or": "({} || {})",
    "select_n": "({0} ? {2} : {1})",
    "sub": "({} - {})",
}
_FLOAT_EXPRESSIONS = _EXPRESSIONS | {
    **{name: f"{name}f({{}})" for name in "atanh ceil cos cosh erf exp expm1 floor log log1p sin sqrt tanh".split()},  # noqa: SIM905
    "abs": "fabsf({})",
    "logistic": "PREFIX_sigmoid({})",
    "max": "PREFIX_max({}, {})",
    "min": "PREFIX_min({}, {})",
    "pow": "powf({}, {})",
    "round": "rintf({})",
    "sign": "PREFIX_sign({})",
}
_INTEGER_EXPRESSIONS = _EXPRESSIONS | {
    "abs": "({0} < 0 ? - {0} : {0})",
    "max": "({1} > {0} ? {1} : {0})",
    "min": "({1} < {0} ? {1} : {0})",
    "sign": "(({0} > 0) - ({0} < 0))",
}
_REDUCED_BY = {"reduce_and": "and", "reduce_max": "max", "reduce_min": "min", "reduce_or": "or", "reduce_sum": "add"}
# Until the arrays on the stack are shared out, each has a placeholder: its number between two @ signs.
_PLACEHOLDER = re.compile(r"@(\d+)@")


class Value(NamedTuple):
    """A vector in C. `entry` gives the expression for the entry at an index, which is itself an expression."""

    entry: Callable[[str], str]
    address: str | None = None  # of its first entry, if its entries lie one after another in memory


class Output(NamedTuple):
    """Where one of a program's outputs is written."""

    array: str
    start: int
    type: str


class Local(NamedTuple):
    """An array on the stack."""

    name: str
    type: str
    size: int


class Body(NamedTuple):
    lines: list[str]
    locals: list[Local]
    tables: list[Table]


def in_array(name: str, start: int = 0) -> Value:
    """The vector that begins at `start` in an array."""
    return Value(lambda index: f"{name}[{_plus(index, start)}]", _plus(name, start))


def body_of(program: Program, inputs: Sequence[Value], outputs: Sequence[Output], prefix: str) -> Body:
    """The statements write no output until all are known to be finite. They use the indices `i` and `j`."""
    writer = _Writer(program, inputs, prefix)
    for operation in program.operations:
        writer.write(operation)
    writer.write_outputs(outputs)
    lines, arrays = _with_shared_arrays(writer.lines, writer.arrays)
    return Body(lines, arrays, writer.tables)


def _plus(expression: str, offset: int) -> str:
    if expression.isdigit():
        return str(int(expression) + offset)
    return f"{expression} + {offset}" if offset else expression


def _c_type(vector: Vector) -> str:
    return "float" if vector.dtype == "float32" else "long"


def _loop(size: int, statement: Callable[[str], str]) -> str:
    return statement("0") if size == 1 else f"for (i = 0; i < {size}; i++) {statement('i')}"


def _unbracketed(expression: str) -> str:
    """Every expression that starts with a bracket is enclosed in it."""
    return expression[1:-1] if expression.startswith("(") else expression


class _Writer:
    def __init__(self, program: Program, inputs: Sequence[Value], prefix: str) -> None:
        self.lines: list[str] = []
        self.tables: list[Table] = []
        self.arrays: list[Vector] = []
        self._program = program
        self._prefix = prefix
        self._values = dict(zip(program.inputs, inputs, strict=True))
        self._stage = ""
        self._readers = collections.defaultdict(list)
        for operation in program.operations:
            for vector in operation.inputs:
                self._readers[vector].append(operation)

    def write(self, operation: Operation) -> None:
        if operation.name == "matmul":
            value = self._matmul(operation)
        elif operation.name == "concatenate":
            value = self._concatenate(operation)
        elif operation.name in REDUCTIONS:
            value = self._reduce(operation)
        else:
            value = self._take(operation) if operation.name == "take" else self._elementwise(operation)
            if not (value.address or self._may_inline(operation, value)):
                value = self._stored(operation.output, value, operation.stage)
        self._values[operation.output] = value

    def write_outputs(self, outputs: Sequence[Output]) -> None:
        results = []
        for vector in self._program.outputs:
            value = self._value(vector)
            # The memory is both an input and an output, so nothing may still be read from it once writing begins.
            if not (value.address and _PLACEHOLDER.match(value.address)):
                value = self._stored(vector, value, self._stage)
            results.append(value)
        for vector, value in zip(self._program.outputs, results, strict=True):
            self._require_finite(vector, value, "Outputs")
        for vector, value, output in zip(self._program.outputs, results, outputs, strict=True):
            cast = "" if output.type == _c_type(vector) else f"({output.type})"
            self._copy(in_array(output.array, output.start), value, vector.size, "Outputs", cast)

    def _add_line(self, line: str, stage: str) -> None:
        if stage and stage != self._stage:
            self.lines += ["", *(f"/* {text} */" for text in c_text.comment(stage))]
            self._stage = stage
        self.lines.append(line)

    def _add_table(self, kind: str, c_type: str, values: np.ndarray) -> str:
        table = Table(f"{kind}_{len(self.tables)}", c_type, values)
        self.tables.append(table)
        return f"{self._prefix}_{table.name}"

    def _new_array(self, vector: Vector) -> str:
        self.arrays.append(vector)
        return f"@{len(self.arrays) - 1}@"

    def _value(self, vector: Vector) -> Value:
        if vector not in self._values:
            constant = self._program.constants[vector]
            if vector.size == 1:
                literal = c_text.number(constant[0]) if vector.dtype == "float32" else str(int(constant[0]))
                self._values[vector] = Value(lambda _: literal)
            else:
                self._values[vector] = in_array(self._add_table("constants", _c_type(vector), constant))
        return self._values[vector]

    def _copy(self, target: Value, source: Value, size: int, stage: str, cast: str = "") -> None:
        self._add_line(_loop(size, lambda i: f"{target.entry(i)} = {cast}{_unbracketed(source.entry(i))};"), stage)

    def _stored(self, vector: Vector, value: Value, stage: str) -> Value:
        array = in_array(self._new_array(vector))
        self._copy(array, value, vector.size, stage)
        return array

    def _require_finite(self, vector: Vector, value: Value, stage: str) -> None:
        if vector.dtype == "float32":
            test = f"{self._prefix}_finite({value.address}, {vector.size})"
            self._add_line(f"if (!{test}) return {self._prefix.upper()}_NOT_FINITE;", stage)

    def _may_inline(self, operation: Operation, value: Value) -> bool:
        """Whether the one operation that reads this result can compute each entry as it needs it."""
        readers = self._readers[operation.output]
        if len(readers) != 1 or operation.output in self._program.outputs:
            return False
        (reader,) = readers
        reads_once = reader.name == "concatenate" or reader.output.size <= operation.output.size
        is_short = len(value.entry("i")) <= _LONGEST_INLINED
        reads_an_array = reader.name == "matmul" or reader.name in REDUCTIONS
        return reads_once and is_short and not reads_an_array and reader.stage == operation.stage

    def _expression(self, name: str, dtype: str) -> str:
        expressions = _FLOAT_EXPRESSIONS if dtype == "float32" else _INTEGER_EXPRESSIONS
        return expressions[name].replace("PREFIX", self._prefix)

    def _elementwise(self, operation: Operation) -> Value:
        inputs = operation.inputs
        if operation.name != "cast":
            expression = self._expression(operation.name, inputs[-1].dtype)
        elif operation.output.dtype == "bool":
            expression = "({} != 0)"
        elif inputs[0].dtype == "bool":
            expression = "({} ? 1.0f : 0.0f)" if operation.output.dtype == "float32" else "({} ? 1L : 0L)"
        else:
            expression = f"(({_c_type(operation.output)}){{}})"
        operands = [(self._value(vector), vector.size) for vector in inputs]

        def entry(index: str) -> str:
            entries = [value.entry(index if size > 1 else "0") for value, size in operands]
            is_call = not expression.startswith("(")
            return expression.format(*(map(_unbracketed, entries) if is_call else entries))

        return Value(entry)

    def _take(self, operation: Operation) -> Value:
        source = self._value(operation.inputs[0])
        if isinstance(operation.indices, slice):
            start = operation.indices.start
            return Value(
                lambda index: source.entry(_plus(index, start)), source.address and _plus(source.address, start)
            )
        table = self._add_table("indices", "long", operation.indices)
        return Value(lambda index: source.entry(f"{table}[{index}]"))

    def _concatenate(self, operation: Operation) -> Value:
        array = self._new_array(operation.output)
        start = 0
        for part in operation.inputs:
            self._copy(in_array(array, start), self._value(part), part.size, operation.stage)
            start += part.size
        return in_array(array)

    def _matmul(self, operation: Operation) -> Value:
        row, matrix = operation.inputs
        output = operation.output
        source = self._value(row)
        if not source.address:
            source = self._stored(row, source, operation.stage)
        weights = self._add_table("weights", "float", self._program.constants[matrix].reshape(row.size, -1).T)
        result = in_array(self._new_array(output))
        call = f"{self._prefix}_matmul({weights}, {source.address}, {row.size}, {result.address}, {output.size});"
        self._add_line(call, operation.stage)
        # An activation could turn an overflow into a number that looks right.
        self._require_finite(output, result, operation.stage)
        return result

    def _reduce(self, operation: Operation) -> Value:
        (vector,) = operation.inputs
        output = operation.output
        width = vector.size // output.size
        source = self._value(vector)
        result = in_array(self._new_array(output))
        total = result.entry("i")

        def entry(index: str) -> str:
            return source.entry(f"{width} * i + {index}")

        if operation.name == "argmax":
            first = "0"
            step = f"if ({entry('j')} > {entry(total)}) {total} = j;"
        else:
            first = _unbracketed(entry("0"))
            combined = self._expression(_REDUCED_BY[operation.name], vector.dtype).format(total, entry("j"))
            step = f"{total} = {_unbracketed(combined)};"
        self._add_line(f"for (i = 0; i < {output.size}; i++) {{", operation.stage)
        self.lines[-1] += f"\n    {total} = {first};\n    for (j = 1; j < {width}; j++) {step}\n}}"
        return result


def _with_shared_arrays(statements: list[str], vectors: list[Vector]) -> tuple[list[str], list[Local]]:
    """Give each placeholder an array, which it shares with others whose lives do not overlap its own."""
    mentions = [[int(number) for number in _PLACEHOLDER.findall(statement)] for statement in statements]
    last_use = {number: index for index, numbers in enumerate(mentions) for number in numbers}
    arrays: dict[str, Local] = {}
    busy_until: dict[str, int] = {}
    names: dict[int, str] = {}
    for index, numbers in enumerate(mentions):
        for number in numbers:
            if number in names:
                continue
            vector = vectors[number]
            free = [
                array for array in arrays.values() if array.type == _c_type(vector) and busy_until[array.name] < index
            ]
            new = Local(f"t{len(arrays)}", _c_type(vector), 0)
            array = min(free, key=lambda array: abs(array.size - vector.size), default=new)
            arrays[array.name] = array._replace(size=max(array.size, vector.size))
            busy_until[array.name] = last_use[number]
            names[number] = array.name
    text = _PLACEHOLDER.sub(lambda found: names[int(found[1])], "\n".join(statements))
    return text.split("\n"), list(arrays.values())
