"""What every reader takes and gives back, and the treatment of labels that they share."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tfq_post.data.inputs import InputSpec
from tfq_post.errors import first_few

LABEL_NAMES = ("y", "label", "labels", "class", "classes", "target", "targets", "category")


@dataclass(frozen=True)
class FileOptions:
    mean: tuple[float, ...] = (0.0,)  # float inputs get (raw - mean) / scale; one value, or one per channel
    scale: tuple[float, ...] = (1.0,)
    resize: tuple[int, int] | None = None  # images: (height, width)
    crop: bool = False  # images: centre-crop instead of stretching
    label_column: str | None = None  # CSV: name or 1-based number
    labels: Path | None = None  # a separate .npy, or COCO's .json
    keys: tuple[str, ...] = ()  # npz: the inputs in order, then optionally the labels
    decimal: str | None = None  # CSV: "." or ","
    encoding: str | None = None  # CSV: as Python names it

    @property
    def coco(self) -> Path | None:
        return self.labels if self.labels and self.labels.suffix.lower() == ".json" else None


@dataclass
class Contents:
    inputs: list[Any]  # for each input, an array or something that gives one when sliced
    labels: np.ndarray | None = None
    notes: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # the inputs' names, if the file gives them


def required(specs: Iterable[InputSpec]) -> list[InputSpec]:
    return [spec for spec in specs if not spec.is_state]


def listed(names: Iterable[Any], limit: int = 12) -> str:
    return first_few(list(map(str, names)), limit)


def numbered_classes(labels: np.ndarray, notes: list[str]) -> np.ndarray:
    """Class names as their places in alphabetical order, as Keras and scikit-learn number them."""
    if labels.dtype.kind not in "US":
        return labels
    classes, numbers = np.unique(labels, return_inverse=True)
    notes.append(f"Classes in alphabetical order: {listed(f'{i}={c}' for i, c in enumerate(classes))}.")
    spellings: dict[str, str] = {}
    for name in map(str, classes):
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(". ")
        if (other := spellings.setdefault(plain, name)) != name:
            notes.append(f"{other!a} and {name!a} count as two classes. If they are one, spell them alike.")
    return numbers.reshape(labels.shape)
