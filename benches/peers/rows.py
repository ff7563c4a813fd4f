"""Reads a prepared file's rows, or the same rows as gzipped JSON where pyarrow is not installed."""

import gzip
import json
from pathlib import Path
from typing import Any


def read_rows(path: str, count: int) -> list[dict[str, Any]]:
    if path.endswith(".json.gz"):
        return json.loads(gzip.decompress(Path(path).read_bytes()))[:count]
    import pyarrow.parquet as pq

    return pq.read_table(path).slice(0, count).to_pylist()
