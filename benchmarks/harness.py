"""What the sections share: traces, timing and tables."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gradstore import files

Step = dict[str, np.ndarray]


@dataclass(frozen=True)
class Bar:
    """A figure, and the bound that the project holds it to."""

    measure: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    def row(self) -> tuple[str, ...]:
        if self.at_least is not None:
            bound, met = f">= {self.at_least}", self.value >= self.at_least
        else:
            bound, met = f"<= {self.at_most}", self.value <= self.at_most
        return self.measure, f"{self.value:.3g}", bound, "yes" if met else "NO"


def trace_names(traces: Path) -> list[str]:
    return sorted(folder.name for folder in traces.iterdir() if any(folder.glob("*.safetensors")))


def load_trace(traces: Path, name: str) -> list[Step]:
    return [files.load(path) for path in sorted((traces / name).glob("*.safetensors"))]


def raw_bytes(step: Step) -> int:
    return sum(array.nbytes for array in step.values())


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def check_same(result: Iterable[np.ndarray], step: Step) -> None:
    if any(got.tobytes() != array.tobytes() for got, array in zip(result, step.values(), strict=True)):
        raise AssertionError("a round trip changed the data")


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header)):
        print("| " + " | ".join(row) + " |")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def print_bars(bars: Iterable[Bar]) -> None:
    print_table("Bars", ("Measure", "Result", "Bar", "Met"), (bar.row() for bar in bars))
