"""The charts of the docs. They are written to build/bench, from where they can be copied to docs/."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

FOLDER = Path("build/bench")


@contextmanager
def chart(name: str, panels: int, height: float = 4.2) -> Iterator[list]:
    """The axes of a row of panels; the file is saved when the block ends."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name, "font.size": 9}):
        figure = Figure(figsize=(10, height), layout="constrained")
        axes = list(figure.subplots(1, panels, squeeze=False)[0])
        for each in axes:
            each.spines[["top", "right"]].set_visible(False)
            each.grid(alpha=0.25)
        yield axes
        FOLDER.mkdir(parents=True, exist_ok=True)
        figure.savefig(FOLDER / f"{name}.svg", metadata={"Date": None})
        figure.savefig(FOLDER / f"{name}.png", dpi=110)
    print(f"\nChart: {FOLDER / name}.svg")
