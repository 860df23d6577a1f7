"""A page about one run or two: a single HTML file that needs no network."""

from gradstore.report.writing import write

__all__ = ["write"]
