"""A log as named columns, whatever file it came from, and the names that people give those columns."""

import abc
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from tether.errors import TetherError

_SAME = {
    "observation": "obs observations state states",
    "action": "act actions",
    "reward": "rewards rew",
    "cost": "costs",
    "mask": "masks",
    "terminated": "terminal terminals termination terminations",
    "truncated": "timeout timeouts truncation truncations",
    "done": "dones",
    "episode": "episodes",
    "info": "infos",
}
_WORDS = {other: word for word, others in _SAME.items() for other in others.split()}


def plain(name: str) -> str:
    """Without its case, its punctuation and a unit in brackets, so that `Obs[3] (K)` is `observation_3`."""
    name = re.sub(r"\([^)]*[^\d)][^)]*\)|\[[^]]*[^\d\]'\"][^]'\"]*]", "", name) if name[:1] not in "([" else name
    words = [word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", name.lower())]
    first = int(words[:1] == ["next"])
    return ".".join(_WORDS.get(word, word) if place == first else word for place, word in enumerate(words))


class Table(abc.ABC):
    """`names` are as the user wrote them. One may stand for a single column, or for an array of several."""

    def __init__(self, title: str, names: Iterable[str]) -> None:
        self.title, self.names = title, list(names)
        self.seams: list[int] = []  # the rows at which another file begins
        self._places = defaultdict[str, list[int]](list)
        for place, name in enumerate(self.names):
            self._places[plain(name)].append(place)

    @abc.abstractmethod
    def numbers(self, places: Sequence[int], lenient: Sequence[int]) -> dict[int, np.ndarray]:
        """Each as `[row, entry]`. The `lenient` are labels: a number stands for each, and NaN for a blank."""

    @abc.abstractmethod
    def where(self, row: int, place: int, entry: int) -> str:
        """In the words of the user's own editor."""

    def width(self, place: int) -> int:
        return 1

    def find(self, name: str) -> int | None:
        """Two that read alike are told apart only by a key of the user's own, as `observation.T` is from `.t`."""
        places = self._places.get(plain(name), [])
        exact = [place for place in places if self.names[place].strip() == name and "." in name]
        if len(exact or places) > 1:
            alike = " and ".join(f"{self.names[place]!r:.40}" for place in places[:2])
            raise TetherError(f"{self.title} has {alike}, and either could be {name}. Keep one.")
        return next(iter(exact or places), None)

    def find_all(self, stems: Sequence[str], size: int) -> list[int]:
        """The places of an array's entries: under names numbered from 0 or from 1, or under one name."""
        for stem in stems:
            numbered = (re.fullmatch(rf"{re.escape(plain(stem))}\.([0-9]{{1,9}})", key) for key in self._places)
            numbers = sorted(int(found[1]) for found in numbered if found)
            if numbers in (list(range(size)), list(range(1, size + 1))) and (
                size > 1 or plain(stem) not in self._places
            ):
                return [int(self.find(f"{stem}_{number}") or 0) for number in numbers]
            whole = self.find(stem)
            if whole is not None and self.width(whole) == size:
                return [whole]
            if numbers or (whole is not None and stem == stems[0]):
                has = f"{len(numbers)}, from {numbers[0]} to {numbers[-1]}" if numbers else self.width(whole or 0)
                raise TetherError(f"{stem} has {size:,} entries in this environment, but {self.title} has {has}.")
        return []


class Arrays(Table):
    """Those of an .npz file or a Minari dataset."""

    def __init__(self, title: str, arrays: dict[str, np.ndarray]) -> None:
        super().__init__(title, arrays)
        self._arrays = [np.atleast_1d(array) for array in arrays.values()]

    def width(self, place: int) -> int:
        return int(np.prod(self._arrays[place].shape[1:]))

    def numbers(self, places: Sequence[int], lenient: Sequence[int]) -> dict[int, np.ndarray]:
        found = {}
        for place in [*places, *lenient]:
            array = self._arrays[place].reshape(-1, self.width(place))
            if array.dtype.kind not in "biuf" and place in places:
                raise TetherError(f"{self.names[place]} in {self.title} should be numbers, but is {array.dtype}.")
            found[place] = array if place in places else np.unique(array, return_inverse=True)[1].reshape(array.shape)
        rows = len(found[places[0]])
        for place in [place for place in places if len(found[place]) != rows]:
            raise TetherError(
                f"{self.title} has {rows:,} rows of {self.names[places[0]]}, but {len(found[place]):,} of "
                f"{self.names[place]}. Give each a row for every step."
            )
        return {place: array for place, array in found.items() if len(array) == rows}

    def where(self, row: int, place: int, entry: int) -> str:
        return f"{self.names[place]}[{row}{f', {entry}' * (self.width(place) > 1)}] of {self.title}"
