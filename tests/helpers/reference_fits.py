"""Fits made in R, with their data.

Parametrize a test over `case_ids(...)`, and get each case with `load_case(case_id, request)`.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from truedag.estimation.batch import Batch
from truedag.language.values import Factor

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference" / "fits"
_SIMULATED = {
    case["id"]: case
    for case in map(
        json.loads, (REFERENCE_DIRECTORY / "fits.jsonl").read_text("utf-8").splitlines()
    )
}
# Fits of real data, by engine. They are read through the `shared` fixture.
_REAL = {
    "lm": "voc_lm longley nhefs_crude nhefs_adjusted nhefs_gformula galton warpbreaks_log",
    "glm": "voc_glm nhefs_ipw nhefs_death warpbreaks_poisson warpbreaks_gamma",
    "glm.nb": "warpbreaks_negbin",
    "lmer": "galton_family sleep_intercept sleep_slope sleep_slope_ml",
    "glmnet": "voc_lasso_0.08 voc_lasso_0.02 voc_lasso_0.005",
}


@dataclass(frozen=True)
class ReferenceCase:
    expected: dict  # R's results, with its term names
    data: pd.DataFrame  # factors are categorical, with R's order of levels

    def __getitem__(self, field):
        return self.expected[field]

    def __contains__(self, field):
        return field in self.expected

    @property
    def batch(self):
        return make_batch_from_dataframe(self.data)

    def translate_term(self, term):
        """Our name for one of R's: `woolB:tensionM` is `wool[T.B]:tension[T.M]`."""
        factors = self.expected.get("factors", {})
        dummies = {f"{f}{level}": f"{f}[T.{level}]" for f in factors for level in factors[f]}
        dummies["(Intercept)"] = "Intercept"
        return re.sub("[^:]+", lambda part: dummies.get(part[0], part[0]), term)

    def get_by_term(self, field):
        """A field that R keys by term, under our names and with NaN for NA."""
        values = self.expected[field] if isinstance(field, str) else field
        return {self.translate_term(k): np.nan if v is None else v for k, v in values.items()}

    def assert_coefficients(self, actual):
        errors = self.get_by_term("se")
        relative = self["tolerance_kind"] == "relative"
        for term, value in self.get_by_term("coef").items():
            scale = max(abs(value), errors[term]) if relative else errors[term]
            if np.isnan(value):
                assert np.isnan(actual[term]), term
            else:
                assert abs(actual[term] - value) <= self["tolerance"] * scale, term


def list_case_ids(*engines):
    """The cases of these engines, each named by its first word: lm, glm, gam, lmer and so on."""
    simulated = [key for key, case in _SIMULATED.items() if case["engine"].split()[0] in engines]
    return simulated + [key for engine in engines for key in _REAL.get(engine, "").split()]


def load_case(case_id, request):
    """`request` is pytest's fixture; a case of real data skips the test where they are absent."""
    if case_id in _SIMULATED:
        expected, directory = _SIMULATED[case_id], REFERENCE_DIRECTORY
    else:
        source = request.getfixturevalue("shared") / "reference" / "fits"
        cases = json.loads((source / "fits.json").read_text("utf-8"))
        expected, directory = next(case for case in cases if case["id"] == case_id), source / "data"
    factors = expected.get("factors", {})
    data = pd.read_csv(directory / expected["data"], dtype=dict.fromkeys(factors, str))
    for name, levels in factors.items():
        data[name] = pd.Categorical(data[name], [str(level) for level in levels])
    return ReferenceCase(expected, data)


def make_batch_from_dataframe(data):
    """A DataFrame as a batch of one."""
    columns = {}
    for name, values in data.items():
        if pd.api.types.is_numeric_dtype(values):
            columns[name] = values.to_numpy(float)[None]
        else:
            factor = pd.Categorical(values)
            columns[name] = Factor(factor.codes.astype(np.intp)[None], tuple(factor.categories))
    return Batch(
        columns, 1, len(data), incomplete_columns=frozenset(data.columns[data.isna().any()])
    )
