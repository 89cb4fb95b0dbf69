"""Looks at a net's scores during an evaluation, for the metrics of each class and the worst records."""

from flowlayers.model.reviews.findings import merged
from flowlayers.model.reviews.review import Review, review_for

__all__ = ["Review", "merged", "review_for"]
