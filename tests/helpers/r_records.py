"""The survival and mixed models of tests/reference/survival_and_mixed."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers.regression import make_batch

from truedag.language.values import Factor

DIRECTORY = Path(__file__).parents[1] / "reference/survival_and_mixed"
LINES = (DIRECTORY / "records.jsonl").read_text("utf-8").splitlines()
RECORDS = {record["id"]: record for record in map(json.loads, LINES)}


def parametrize_records(*engines):
    names = [name for name, record in RECORDS.items() if record["engine"] in engines]
    return pytest.mark.parametrize("record", [RECORDS[name] for name in names], ids=names)


def load_frame(record):
    return pd.read_csv(DIRECTORY / record["data"])


def load_batch(record):
    columns = dict(load_frame(record).items())
    for name, column in columns.items():
        if not pd.api.types.is_numeric_dtype(column):
            factor = pd.Categorical(column, record.get("factors", {}).get(name))
            columns[name] = Factor(factor.codes[None].astype(np.intp), tuple(factor.categories))
    return make_batch(**columns)


def order_like_r(fit, values, expected):
    """Return the first replicate of `values` in the order of the R names that key `expected`."""
    names = [name.replace("[T.", "").replace("]", "") for name in fit.names]
    return np.array([values[0, names.index(name.strip("()"))] for name in expected])


def assert_terms_match(fit, values, expected, rtol=1e-6):
    np.testing.assert_allclose(order_like_r(fit, values, expected), [*expected.values()], rtol)
