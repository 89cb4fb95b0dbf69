"""Writes a run as one HTML page, and a stream's samples as one PNG."""

from flowlayers.report.page import write
from flowlayers.report.sample_sheet import sheet

__all__ = ["sheet", "write"]
