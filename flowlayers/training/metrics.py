"""Means of metrics over batches."""

from __future__ import annotations

from collections.abc import Mapping


class Means:
    def __init__(self) -> None:
        self._sums: dict[str, tuple[float, float]] = {}

    def add(self, metrics: Mapping[str, tuple[float, float]]) -> None:
        """Takes each metric as (value, weight)."""
        for key, (value, weight) in metrics.items():
            total, count = self._sums.get(key, (0.0, 0.0))
            self._sums[key] = (total + value * weight, count + weight)

    def take(self) -> dict[str, float]:
        """The means so far, which then start anew."""
        sums, self._sums = self._sums, {}
        return {key: total / count if count else 0.0 for key, (total, count) in sums.items()}
