"""Writes tables for the tests."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq


def class_label(*names):
    return {"names": list(names), "_type": "ClassLabel"}


def write_table(path, columns, features=None, **options):
    """Writes {name: values} in the format of the path's suffix. `features` is Hugging Face's metadata."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        metadata = features and {"huggingface": json.dumps({"info": {"features": features}})}
        pq.write_table(pa.table(columns, metadata=metadata), path, **options)
        return path
    rows = list(zip(*columns.values(), strict=True))
    with open(path, "w", encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)
        else:
            csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows([list(columns), *rows])
    return path
