"""Opening the package's versioned JSON documents."""

import json
import os
from pathlib import Path
from typing import Any

from tfq_post.atomic import PathLike
from tfq_post.errors import QuantizationError, brief


def read_document(path: PathLike, kind: str, newest_version: int) -> dict[str, Any]:
    if not isinstance(path, str | os.PathLike):
        raise QuantizationError(f"Expected the path of a {kind} file, not {type(path).__name__}.")
    try:
        document = json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise QuantizationError(f"Cannot read {str(path)!r}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise QuantizationError(f"{str(path)!r} is not a {kind} file: not valid JSON ({brief(error)}).") from error
    if not isinstance(document, dict) or document.get("format") != kind:
        raise QuantizationError(f"{str(path)!r} is not a {kind} file.")
    if document.get("version") not in range(1, newest_version + 1):
        raise QuantizationError(
            f"{str(path)!r} has format version {document.get('version')!r}, and this release reads up to "
            f"{newest_version}. Upgrade tfq_post."
        )
    return document
