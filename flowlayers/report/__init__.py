"""Pictures: a run as one HTML page, and a stream's samples as one PNG."""

from flowlayers.report.page import write
from flowlayers.report.samples import sheet

__all__ = ["sheet", "write"]
