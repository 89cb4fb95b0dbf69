"""The table of each class's or number's metrics, as `eval` prints it and the report shows it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]

_COUNTS = {"name": "class", "records": "records", "recall": "recall", "precision": "precision"}
_COLUMNS = {
    "classification": _COUNTS | {"f1": "F1"},
    "multilabel": _COUNTS | {"f1": "F1", "average_precision": "average precision"},
    "regression": {"name": "number", "records": "records", "mae": "MAE", "rmse": "RMSE", "r2": "R²"},
    "segmentation": _COUNTS | {"records": "pixels", "iou": "IoU", "dice": "Dice"},
}
_RANKED_BY = {"classification": "recall", "multilabel": "average_precision", "regression": "r2", "segmentation": "iou"}


def tabulated(kind: str, rows: Sequence[Row]) -> tuple[list[str], str, list[list[str]]]:
    """Returns the head, the alignment of each column, and the cells of the rows."""
    columns = _COLUMNS[kind]
    cells = [[_cell(kind, key, row[key]) for key in columns] for row in rows]
    return list(columns.values()), "<" + ">" * (len(columns) - 1), cells


def weakest(kind: str, rows: Sequence[Row]) -> list[Row]:
    """Returns the rows that have records, from the worst up."""
    return sorted(
        (row for row in rows if row["records"]), key=lambda row: (row[_RANKED_BY[kind]] or 0, -row["records"])
    )


def _cell(kind: str, key: str, value: Any) -> str:
    if value is None or key == "name":
        return "-" if value is None else str(value)
    if key == "records":
        return f"{value:,}"
    return f"{value:.4g}" if kind == "regression" else f"{value:.1%}"
