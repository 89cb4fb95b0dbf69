"""The sections on a run's last evaluation: the metrics of each class or number, the masks, and the worst mistakes."""

from __future__ import annotations

from typing import Any

from flowlayers.model.task import task_of
from flowlayers.report.cards import guess_card, mask_cards, mask_legend
from flowlayers.report.confusion import confusion_matrix
from flowlayers.report.curves import scatter_plot
from flowlayers.report.markup import Content, NothingToShow, note, table, tag
from flowlayers.report.metric_table import tabulated, weakest
from flowlayers.report.run import Run

_MOST_ROWS = 200
_EXPLANATIONS = {
    "multilabel": "A class is guessed where its probability is over a half. Average precision needs no such threshold.",
    "regression": "An R² of 1 is perfect, and one of 0 is no better than always guessing the mean.",
    "segmentation": "The pixels of all records are counted together.",
}


def kind_of_run(run: Run) -> str:
    """The first release reviewed only classifiers, and so did not state the task."""
    if review := run.details.get("review"):
        return str(review.get("task", "classification"))
    task = None if isinstance(run.model_or_reason, str) else task_of(run.model.net)
    return task.kind if task else "classification"


def _review_of(run: Run) -> dict[str, Any]:
    if not (isinstance(run.model_or_reason, str) or task_of(run.model.net) or run.details.get("review")):
        raise NothingToShow("The net does not give each record one class, several, some numbers or a mask.")
    if not (review := run.detail("review")) or not (review.get("confusion") or review.get("table")):
        subject = "no classifier" if kind_of_run(run) == "classification" else "nothing"
        raise NothingToShow(
            f"The run has evaluated {subject} on a test or validation stream" + ("." if run.finished else " yet.")
        )
    return dict(review)


def confusion(run: Run) -> Content:
    return confusion_matrix(_review_of(run))


def metrics(run: Run) -> Content:
    review, kind = _review_of(run), kind_of_run(run)
    rows, text = review["table"], f"On the {review['phase']} records, at step {review['step']:,}. {_EXPLANATIONS[kind]}"
    if len(rows) > _MOST_ROWS:
        text += f" These are the weakest {_MOST_ROWS} of {len(rows):,}."
        rows = weakest(kind, rows)[:_MOST_ROWS]
    plots = [
        scatter_plot(row["name"], points)
        for row, points in zip(review["table"], review.get("points", ()), strict=False)
    ]
    return note(text), table(*tabulated(kind, rows)), tag("div", plots, class_="charts plots") if plots else ""


def masks(run: Run) -> Content:
    review = _review_of(run)
    text = f"The first {review['phase']} records. Each shows the image, its mask, and the net's guess."
    return note(text), mask_legend([row["name"] for row in review["table"]]), mask_cards(review["examples"])


def mistakes(run: Run) -> Content:
    review, kind = _review_of(run), kind_of_run(run)
    if not (worst := review["mistakes"]):
        raise NothingToShow(f"The net made no mistake in the {review['phase']} phase at step {review['step']:,}.")
    if kind == "segmentation":
        return note(f"The {review['phase']} records with the most wrong pixels, the worst first."), mask_cards(worst)
    if kind == "classification":
        text = f"The {review['phase']} records whose true class got the least probability, the worst first."
        names, head = review["classes"], ["record", "class", "taken for", "with probability"]
        rows = [(m["record"], names[m["label"]], names[m["guess"]], f"{m['probability']:.1%}") for m in worst]
    else:
        text = f"The {review['phase']} records with the largest errors, the worst first."
        head, rows = ["record", "label", "taken for"], [(m["record"], m["label"], m["guess"]) for m in worst]
    if worst[0]["picture"] is None:
        return note(text), table(head, "<<<>"[: len(head)], rows)
    cards = (
        guess_card(mistake, label, f"taken for {guess}", [tag("small", f"{each} sure") for each in rest])
        for mistake, (_, label, guess, *rest) in zip(worst, rows, strict=True)
    )
    return note(text), tag("div", cards, class_="cards")
