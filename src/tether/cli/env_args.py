"""Reads the value of an --env-arg. Where it has two readings, the environment's own signature may choose."""

import ast
import contextlib
import math
import re
import warnings
from typing import Any

from tether import parsing
from tether.errors import TetherError
from tether.parsing import NOTHING, TRUTHS, Ambiguous
from tether.runs.arguments import kind_of

_WORDS = {"true": True, "false": False, "inf": math.inf, "infinity": math.inf, "nan": math.nan} | dict.fromkeys(NOTHING)
# These mean the same to any environment, which then need not be imported.
_PLAIN = re.compile(r"-?(0|[1-9]\d*)(\.\d*[1-9])?|true|false", re.I)
# Commands that work may hold these, meaning text or a pair. So they keep that reading, with a warning.
_AS_PYTHON = re.compile(r"[a-z]+|0\d+|-?\d+,(0|[1-9]\d*)|[^\d\[({].*=.*", re.I)
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def argument(name: str, text: str, env: Any) -> Any:
    kind = None if _PLAIN.fullmatch(text) else kind_of(env, name)
    try:
        return _value(name, text, kind)
    except Ambiguous as error:
        if kind is None and _AS_PYTHON.fullmatch(text):
            value = _literal_or(text, text)
            warnings.warn(f"--env-arg {name}: {error} It is read as {value!r}.", stacklevel=1)
            return value
        raise TetherError(f"--env-arg {name}: {error}") from None


def _value(name: str, text: str, kind: type | None) -> Any:
    bare, as_text = parsing.unquoted(text), f"""For text, write "{name}='{text:.60}'"."""
    if kind is bool and bare.lower() in TRUTHS:
        return TRUTHS[bare.lower()]
    if bare != text and not (kind in (int, float) and re.fullmatch(r"[-+.,\d]+", bare)):
        # In a Windows path a backslash is itself.
        return bare if text[0] not in "'\"" or re.match(r"\w:\\[^\\]", bare) else _literal_or(bare, text)
    if kind is str:
        if re.fullmatch(r"\d+\.\d+0", text):
            raise Ambiguous(f"{text} is ambiguous. For a number, write {float(text)}. {as_text}")
        return _literal_or(text, "None" if text == "none" else text)
    if kind is bool and text.isalpha() and text.lower() not in NOTHING:
        raise Ambiguous(f"it takes true or false, not {text:.60}. {as_text}")
    if re.fullmatch(r"[^=\[({]*[,; ] *\w+=.*", text):
        raise Ambiguous(f"{text:.60} looks like several arguments. Give each its own --env-arg. {as_text}")
    if re.fullmatch(r"[-+−]?\d[\d,.'’\s]*(e[-+]?\d+|[kmb])?", bare, re.I):
        number = _with_commas(name, bare, kind) if "," in bare else _number(name, bare, kind, as_text)
        if number is not None:
            return number
    try:
        return _structure(text, as_text)
    except Ambiguous:
        raise
    except _UNREADABLE:
        if re.match(r"[\[({][-\d\s\[({'\"]|\[.*,.*\]$", text):
            raise Ambiguous(f"{text:.60} is not a list such as [1, 1024] or ['a.csv'], or a table. {as_text}") from None
        return text


def _number(name: str, text: str, kind: type | None, as_text: str) -> float | None:
    """None leaves it to be read as Python would."""
    if re.fullmatch(r"[-+]?0\d+", text) and kind not in (int, float):
        raise Ambiguous(f"{text} is ambiguous. For a number, write {int(text)}. {as_text}")
    # 2.0 stays a float, whatever the default.
    if kind is int and not re.fullmatch(r"[-+]?\d+\.0?", text):
        try:
            return parsing.count(text)
        except Ambiguous:
            raise
        except ValueError:
            pass
    parsing.doubt_point(f"--env-arg {name}", text)
    with contextlib.suppress(ValueError):
        return float(parsing.number(text)) if kind in (int, float) or text[0] == "−" else None
    return None


def _with_commas(name: str, text: str, kind: type | None) -> float | None:
    """None if it is no number, and so perhaps a tuple. Nobody pads the items of one with zeros, or spaces a number."""
    padded, listed = re.search(r"(^|,)-?0\d", text), "[" + re.sub(r",0*(?=\d)", ", ", text) + "]"
    if kind is tuple and padded:
        raise Ambiguous(f"{text} is ambiguous. Write a list without thousands marks, as in [1024] or {listed}.")
    if kind is tuple or ", " in text or not (readings := _readings(text, kind)):
        return None
    if len(readings) == 1 and (padded or (kind is float and text.startswith(("0,", "-0,")))):
        return readings[0]
    numbers = " or ".join(map(str, readings))
    raise Ambiguous(f'{text} is ambiguous. Write {numbers} for one number, or "{name}={listed}" for a list.')


def _readings(text: str, kind: type | None) -> list[float]:
    """As one number, with its commas marking thousands or a fraction."""
    found: list[float] = []
    with contextlib.suppress(ValueError):
        found.append(parsing.count(text))
    if not (kind is int and found):
        with contextlib.suppress(ValueError):
            found.append(float(parsing.number(text.replace(",", ".") if re.fullmatch(r"-?\d+,\d+", text) else text)))
    return list(dict.fromkeys(found))


def _literal_or(fallback: str, text: str) -> Any:
    with contextlib.suppress(*_UNREADABLE):
        return ast.literal_eval(text)
    return fallback


def _structure(text: str, as_text: str) -> Any:
    """A Python literal, in which true, null and the like have any case, and inside brackets other words are text."""
    bracketed = bool(re.match(r"\[|\{.*:|\(.*,", text))

    class Words(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            word = node.id.lower()
            if word in TRUTHS and word not in _WORDS:
                truth = str(TRUTHS[word]).lower()
                cure = "For text, put it in quotes." if node.id != text else as_text
                raise Ambiguous(f"{node.id} is ambiguous. For a truth value, write {truth}. {cure}")
            return ast.Constant(_WORDS.get(word, node.id)) if word in _WORDS or bracketed else node

        def visit_Constant(self, node: ast.Constant) -> ast.AST:
            # Python reads [1,000] as [1, 0].
            if node.value == 0 and re.match(r"0\d", ast.get_source_segment(text, node) or ""):
                raise ValueError
            return node

    return ast.literal_eval(Words().visit(ast.parse(text, mode="eval")))
