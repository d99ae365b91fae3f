"""The target column: its classes, and its encoding."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from itertools import permutations
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa

from gpuprior.data import spelling
from gpuprior.data.table import MANY, Table, counts_of, per_row
from gpuprior.data.vocabulary import UNSEEN, Vocabulary
from gpuprior.errors import MOST_CLASSES, InputError, nearest, quoted
from gpuprior.runtime.device import Array, namespace
from gpuprior.runtime.partitions import Partitions

type Label = bool | int | float | str
SLIPS_ARE_RARER = 10  # times, than the label that was meant
_STRAY_MARKS = " .,;:!?'\"`"
_PLAINLY_POSITIVE = {("0", "1"), ("false", "true"), ("no", "yes"), ("f", "t"), ("n", "y")}


@dataclass(frozen=True)
class Target:
    """What is predicted. With two classes the positive one is second; more are sorted."""

    column: str
    classes: tuple[Label, ...] = ()
    positive_known: bool = True  # false where the order of two classes was ours, not the user's

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.classes)

    @cached_property
    def sorted_order(self) -> slice:
        """Indexes anything that is per class into the classes' sorted order."""
        flipped = len(self.classes) == 2 and list(self.classes) != sorted(self.classes)  # type: ignore[type-var]
        return slice(None, None, -1 if flipped else 1)

    @property
    def sorted_classes(self) -> tuple[Label, ...]:
        return self.classes[self.sorted_order]

    def in_sorted_order(self) -> Target:
        return Target(self.column, self.sorted_classes)

    def index(self, label: object, where: str) -> int:
        code = self.vocabulary.code(label)
        if code == UNSEEN:
            raise InputError(f'Unknown class "{label}" in {where}. {nearest(label, self.classes)}')
        return code

    def require_positive(self, what: str) -> None:
        if len(self.classes) != 2:
            raise InputError(
                f"{what} speaks of one of two classes, but there are {len(self.classes)}. "
                "Give a table by class."
            )
        if not self.positive_known:
            raise InputError(
                f"{what} speaks of the positive class, which could be either of {quoted(self.classes)}. "
                "Set positive."
            )

    def encode(self, table: Table, name: str) -> Array:
        """Class numbers or values, as float64."""
        if not self.classes:
            return table.finite(name, "target")
        codes, _ = self.vocabulary.encode(table, name)
        if (bad := namespace(codes).isnan(codes)).any():
            table.refuse(
                bad, name, "target", f"but every row needs one of the classes {quoted(self.classes)}."
            )
        return codes.astype(np.float64)


def _class_key(label: object) -> str:
    """What the spellings of one class share."""
    return spelling.whole(unicodedata.normalize("NFKC", str(label))).lower()


def _is_slip(key: str, rows: int, of: str) -> bool:
    """Whether a label looks like a mistyped other: with stray marks, or if it is alone, by one letter."""
    if "".join(own for own in key if unicodedata.category(own) != "Cf").strip(_STRAY_MARKS) == of:
        return True
    if rows > 1 or len(of) < 3 or re.findall(r"\d+", key) != re.findall(r"\d+", of):
        return False
    return sorted(key) == sorted(of) or SequenceMatcher(None, key, of).ratio() >= 1 - 1 / len(of) - 1e-9


def _refuse_slips(tables: Partitions[list[Table]], name: str, counts: dict[str, int]) -> None:
    for (key, rows), (other, its_rows) in permutations(counts.items(), 2):
        if its_rows >= SLIPS_ARE_RARER * rows and _is_slip(key, rows, other):
            why = (
                f'which looks like a slip for "{other}". Correct it, or give that class a name less like it.'
            )

            def refuse(own: list[Table], key: str = key, why: str = why) -> int:
                for table in own:
                    text, places = table.labels(name)
                    odd = np.array([_class_key(label) == key for label in text.to_pylist()], bool)
                    if (bad := per_row(odd, places, False)).any():
                        table.refuse(bad, name, "target", why)
                return 0

            tables.sum(refuse)


def _count_labels(tables: list[Table], name: str) -> Counter[Any]:
    found: Counter[Any] = Counter()
    for table in tables:
        values, places = table.distinct(name)
        text, counts = spelling.spelt(values), counts_of(values, places)
        blank = spelling.absent(text) | spelling.matches(text, "(?i)^-?inf$")
        if (bad := per_row(blank, places, True)).any():
            table.refuse(bad, name, "target", "but every training row needs a class. Remove such rows.")
        kind = values.type
        plain = pa.types.is_boolean(kind) or pa.types.is_integer(kind) or pa.types.is_floating(kind)
        used = np.flatnonzero(counts)[: MOST_CLASSES + 1]
        for label, count in zip(
            (values if plain else text).take(used).to_pylist(), counts[used].tolist(), strict=True
        ):
            found[label, table.typed] += count
    return found


def _as_truths(keys: set[str]) -> dict[str, str]:
    """One spelling for truth values that files have spelt in several ways."""
    text = pa.array(list(keys), pa.string())
    if len(keys) <= 2 or not spelling.are_truths(text):
        return {}
    pairs = zip(text.to_pylist(), spelling.truths(text), strict=True)
    respelt = {key: "true" if truth else "false" for key, truth in pairs if not np.isnan(truth)}
    return respelt if len(respelt) > 2 else {}


def learn_classes(tables: Partitions[list[Table]], name: str, positive: object | None) -> Target:
    counted = tables.sum(lambda own: _count_labels(own, name))
    respelt = _as_truths({_class_key(label) for label, _ in counted})
    spellings: dict[str, Counter[Any]] = {}
    for (written, _), count in sorted(counted.items(), key=str):
        label = respelt.get(_class_key(written), written)
        spellings.setdefault(_class_key(label), Counter())[label] += count
    labels = [found.most_common(1)[0][0] for found in spellings.values()]
    counts = {key: found.total() for key, found in spellings.items()}
    _check_classes(name, counts)
    _refuse_slips(tables, name, counts)

    as_written = all(typed for _, typed in counted)
    if not as_written and all(re.fullmatch(spelling.INTEGER, str(label)) for label in labels):
        labels = [int(label) for label in labels]
    elif len({type(label) for label in labels}) > 1:
        labels = [str(label) for label in labels]
    return _order_classes(name, sorted(labels), positive)


def _order_classes(name: str, labels: list[Any], positive: object | None) -> Target:
    target = Target(name, tuple(labels))
    if len(labels) != 2:
        if positive is not None:
            raise InputError(
                f"positive is for two classes, but the target has {len(labels)}: {quoted(labels)}."
            )
        return target
    keys = tuple(_class_key(label) for label in labels)
    flip = keys[::-1] in _PLAINLY_POSITIVE if positive is None else target.index(positive, "positive") == 0
    known = positive is not None or flip or keys in _PLAINLY_POSITIVE
    return Target(name, tuple(labels[::-1] if flip else labels), known)


def _check_classes(name: str, counts: dict[str, int]) -> None:
    text = pa.array(list(counts), pa.string())
    numeric = spelling.matches(text, spelling.NUMBER) | spelling.matches(text, r"^-?\d+,\d+$")
    gaps = spelling.matches(text, spelling.MISSING)
    if numeric.sum() > 1 and gaps.any() and (numeric | gaps).all():
        mark = text[int(gaps.argmax())].as_py()
        raise InputError(f'Target "{name}" is missing ("{mark}") in {counts[mark]:,} rows. Remove such rows.')
    scattered = len(counts) > MANY and (median(counts.values()) <= 3 or len(counts) > MOST_CLASSES)
    if numeric.all() and (scattered or spelling.matches(text, r"[.,]\d+(e-\d+)?$").any()):
        raise InputError(
            f'Unknown label type: target "{name}" is continuous, '
            f"with values such as {quoted(list(counts)[:3])}. "
            'Set task = "regression", or use PriorRegressor.'
        )
    if len(counts) > MOST_CLASSES:
        raise InputError(f'Target "{name}" has more than {MOST_CLASSES:,} classes, which is the limit.')
    if not counts:
        raise InputError("There are no rows to train on (0 samples).")
    if len(counts) < 2:
        raise InputError(
            f'Target "{name}" has only one class, {quoted(counts)}. Classification needs two or more.'
        )
