"""Reads the cells of a log as numbers, with a decimal point or a decimal comma."""

import contextlib
import re

import numpy as np

_SWAP_COMMAS_AND_POINTS = str.maketrans(",.", ".,")
# A number with a decimal point and grouped digits: 1,250,000.5, 1 250 000.5, 1'250'000.5 or the Indian 12,50,000.5.
_GROUPED_NUMBER = r"[+-]?[1-9]\d{0,2}(?:,\d\d)*(?:[,'’\s]\d{3})+(?:\.\d*)?"
_GROUP_SEPARATOR = r"[,'’\s]"
# A number such as 1,250, whose mark may be a decimal mark or a thousands separator.
AMBIGUOUS_NUMBER = re.compile(r"[+−-]?[1-9]\d{0,2}[,.]\d{3}")
_NUMBER_WITH_MARK = re.compile(r"[+−-]?[\d'’\s.,]*?(?P<mark>[.,])\d+(e[+-]?\d+)?", re.IGNORECASE)


def parse(cells: np.ndarray, decimal_mark: str) -> np.ndarray:
    """The number in each cell, and NaN where there is none."""
    import pandas as pd

    texts = pd.Series(cells, dtype=object)
    if decimal_mark == ",":
        texts = texts.str.translate(_SWAP_COMMAS_AND_POINTS)
    # In most columns, every cell is a plain number.
    with contextlib.suppress(ValueError):
        return texts.to_numpy().astype(float)

    # Otherwise each distinct text is looked at once. `to_numeric` may round the last digit wrongly, so it is used only
    # to tell which texts are numbers.
    codes, distinct = pd.factorize(texts)
    texts = pd.Series(distinct, dtype=object)
    is_unreadable = pd.to_numeric(texts, errors="coerce").isna()
    repaired = texts[is_unreadable].str.replace("−", "-")
    is_grouped = repaired.str.fullmatch(_GROUPED_NUMBER).astype(bool)
    repaired = repaired.mask(is_grouped, repaired.str.replace(_GROUP_SEPARATOR, "", regex=True))
    is_number = pd.to_numeric(repaired, errors="coerce").notna()
    texts = texts.mask(is_unreadable, repaired.where(is_number, "nan"))
    return texts.to_numpy().astype(float)[codes]


def decimal_mark_of(text: str) -> str | None:
    """The text's decimal mark, or None if it is not a number, has no decimal mark, or can be read in two ways."""
    match = _NUMBER_WITH_MARK.fullmatch(text)
    if not match or AMBIGUOUS_NUMBER.fullmatch(text):
        return None
    # A mark that appears twice separates thousands.
    return match["mark"] if text.count(match["mark"]) == 1 else None
