"""A detector's labels: YOLO's text files beside the photos, or COCO's JSON.

Either becomes one array for each photo, whose rows are a class, a centre and a size, as shares of the photo.
"""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tfq_post.errors import QuantizationError, brief

_BOX = re.compile(r"\s*(-?[\d.][\d.eE+-]*\s+){4}")


def yolo_label_files(photos: Sequence[Path]) -> list[Path] | None:
    """Where each photo's labels would be: beside it, or under `labels` in place of `images`. None if none are."""
    beside = [photo.with_suffix(".txt") for photo in photos]
    apart = [Path("labels".join(str(path).rsplit("images", 1))) for path in beside]
    return next((files for files in (beside, apart) if any(map(_starts_with_a_box, files))), None)


def _starts_with_a_box(file: Path) -> bool:
    """Other text, such as a caption, may lie beside a photo too."""
    return file.is_file() and bool(_BOX.match(file.read_text("utf-8-sig", errors="replace")))


def read_yolo(files: Sequence[Path]) -> np.ndarray:
    """A photo without a file has no objects."""
    return _by_photo([_yolo_rows(file) if file.is_file() else [] for file in files])


def _yolo_rows(file: Path) -> list[list[float]]:
    try:
        rows = [list(map(float, line.split())) for line in file.read_text("utf-8-sig").splitlines() if line.strip()]
        if any(len(row) != 5 or not np.isfinite(row).all() for row in rows):
            raise ValueError("a line does not have five numbers")
    except ValueError as error:
        raise QuantizationError(
            f"Cannot read the labels {file}: {brief(error)}. Give UTF-8 text with one box on each line: its class, "
            "then the x and y of its centre, its width and its height, from 0 to 1."
        ) from error
    return rows


def read_coco(path: Path, photos: Sequence[Path]) -> np.ndarray:
    """Classes are numbered from 0, in the order of the categories' ids. Crowds are left out."""
    try:
        document = json.loads(path.read_bytes())
        classes = {key: number for number, key in enumerate(sorted(each["id"] for each in document["categories"]))}
        images = {image["id"]: image for image in document["images"]}
        rows = defaultdict(list)
        for found in (each for each in document["annotations"] if not each.get("iscrowd")):
            image = images[found["image_id"]]
            left, top, width, height = _finite(found["bbox"]) / _finite([image["width"], image["height"]] * 2)
            rows[image["id"]].append([classes[found["category_id"]], left + width / 2, top + height / 2, width, height])
        ids = {Path(image["file_name"]).name: key for key, image in images.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise QuantizationError(
            f"Cannot read {path} as COCO's JSON ({brief(error)}). It needs images, annotations and categories."
        ) from error
    if unknown := [photo.name for photo in photos if photo.name not in ids]:
        raise QuantizationError(f"{path} does not list the photo {unknown[0]!r}. Give the labels of these photos.")
    return _by_photo([rows[ids[photo.name]] for photo in photos])


def _finite(numbers: list) -> np.ndarray:
    return np.asarray_chkfinite(numbers, float)


def _by_photo(rows: Sequence[list[list[float]]]) -> np.ndarray:
    return np.fromiter((np.array(each, np.float32).reshape(-1, 5) for each in rows), object, len(rows))
