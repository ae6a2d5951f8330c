"""What every benchmark shares: its command line, and a Markdown table on stdout."""

import argparse
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tfq_post


def start(description: str | None, folder: str = "corpus", only: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(folder, type=Path, help=f"the {folder} folder")
    if only:
        parser.add_argument("--only", nargs="+", choices=only, default=only)
    warnings.simplefilter("ignore", tfq_post.QuantizationWarning)
    return parser.parse_args()


def header(*titles: str) -> None:
    print()
    row(*titles)
    row(*["---"] * len(titles))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def timed(function: Callable, *arguments: Any, **options: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - began
