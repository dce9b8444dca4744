"""Reads the cells of a log as numbers, with a decimal point or a decimal comma."""

import contextlib
import re

import numpy as np

_SWAP_MARKS = str.maketrans(",.", ".,")
# With a decimal point: 1,250,000.5 or 1 250 000.5 or 1'250'000.5, or in the Indian way 12,50,000.5.
_GROUPED = r"[+-]?[1-9]\d{0,2}(?:,\d\d)*(?:[,'’\s]\d{3})+(?:\.\d*)?"
_GROUP_MARK = r"[,'’\s]"
# Such as 1,250, in which the mark may come before either decimals or thousands.
EITHER_MARK = re.compile(r"[+−-]?[1-9]\d{0,2}[,.]\d{3}")
_WITH_MARK = re.compile(r"[+−-]?[\d'’\s.,]*?(?P<mark>[.,])\d+(e[+-]?\d+)?", re.IGNORECASE)


def parse(cells: np.ndarray, decimal_mark: str) -> np.ndarray:
    """The number in each cell, and NaN where there is none."""
    import pandas as pd

    texts = pd.Series(cells, dtype=object)
    if decimal_mark == ",":
        texts = texts.str.translate(_SWAP_MARKS)
    with contextlib.suppress(ValueError):
        return texts.to_numpy().astype(float)

    codes, distinct = pd.factorize(texts)
    texts = pd.Series(distinct, dtype=object)
    unread = pd.to_numeric(texts, errors="coerce").isna()
    respelled = texts[unread].str.replace("−", "-")
    is_grouped = respelled.str.fullmatch(_GROUPED).astype(bool)
    respelled = respelled.mask(is_grouped, respelled.str.replace(_GROUP_MARK, "", regex=True))
    texts = texts.mask(unread, respelled.where(pd.to_numeric(respelled, errors="coerce").notna(), "nan"))
    # to_numeric only tells which cells are numbers, because it may round the last digit wrongly.
    return texts.to_numpy().astype(float)[codes]


def decimal_mark_of(text: str) -> str | None:
    """The decimal mark of a number that can be read in only one way."""
    found = _WITH_MARK.fullmatch(text)
    if not found or EITHER_MARK.fullmatch(text) or text.count(found["mark"]) > 1:
        return None
    return found["mark"]
