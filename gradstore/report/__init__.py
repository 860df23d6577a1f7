"""A report on one run or two, as a single HTML file that needs no network."""

from gradstore.report.writing import write

__all__ = ["write"]
