"""The specification of a regression, and its dispatch to a solver."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from truedag.errors import TruedagError, format_list, suggest_closest_name
from truedag.estimand.definition import Estimand
from truedag.estimation.batch import Batch
from truedag.estimation.chunking import estimate_in_chunks, get_chunk_size
from truedag.estimation.design.absorption import select_absorbed_term
from truedag.estimation.design.groups import get_groups
from truedag.estimation.design.matrix import build_design
from truedag.estimation.design.model_data import ModelData
from truedag.estimation.design.model_frame import ModelFrame
from truedag.estimation.design.response import build_model_data
from truedag.estimation.estimates import Estimates, Failure
from truedag.estimation.formula.parser import Formula
from truedag.estimation.formula.references import (
    VariableReference,
    check_expression,
    find_references,
)
from truedag.estimation.formula.terms import Term
from truedag.estimation.glm.canonical import has_plain_solver
from truedag.estimation.glm.families import FAMILIES, Family
from truedag.estimation.glm.irls import fit_irls
from truedag.estimation.glm.least_squares import fit_least_squares
from truedag.estimation.glm.links import LINKS, Link
from truedag.estimation.inference.contrast_plan import ContrastPlan, build_contrast_plan
from truedag.estimation.inference.sandwich import ClusterDependence
from truedag.estimation.mixed.model import check_random_terms, count_random_cells, fit_mixed_model
from truedag.estimation.regression_fit import RegressionFit
from truedag.language.syntax import Expr, Infix

SE_TYPES = ("model", "hc3", "hac", "cluster(group)")

_CLUSTER_PATTERN = re.compile(
    r"\s*cluster\s*\(\s*(?:`([^`]+)`|([^`()\s](?:[^`()]*[^`()\s])?))\s*\)\s*"
)
# Array elements per chunk. Iterative solvers reread theirs, so it must fit the CPU cache.
_DIRECT_CHUNK_CELLS = 1 << 23
_ITERATIVE_CHUNK_CELLS = 1 << 20


@dataclass(frozen=True)
class Regression:
    """A validated regression model, independent of any data.

    Attributes
    ----------
    formula : Formula
    family : str
        A key of `FAMILIES`. A cbind() response changes the default to "binomial", and Surv() to
        "cox".
    link : str or None
        None is replaced by the family's default.
    se : str
        One of `SE_TYPES`.
    where : Expr or None
        The condition that fitted rows satisfy.
    weights : Expr or None
        Prior weights.
    reml : bool
        Whether a linear mixed model is fitted by REML rather than maximum likelihood.
    quadrature : int
        The adaptive quadrature nodes of a generalized mixed model; 1 is Laplace's approximation.
    ties : {"efron", "breslow"}
        The treatment of tied event times in a Cox model.
    """

    formula: Formula
    family: str = "gaussian"
    link: str | None = None
    se: str = "model"
    where: Expr | None = None
    weights: Expr | None = None
    reml: bool = True
    quadrature: int = 1
    ties: str = "efron"

    def __post_init__(self) -> None:
        if self.family not in FAMILIES:
            hint = suggest_closest_name(self.family, FAMILIES)
            raise TruedagError(f"there is no family {self.family}", None, hint)
        if self.formula.binomial_counts and self.response_family.is_least_squares:
            object.__setattr__(self, "family", "binomial")
        if self.formula.survival and self.response_family.is_least_squares:
            object.__setattr__(self, "family", "cox")
        family = self.response_family
        self._check_formula()
        if self.link is None:
            object.__setattr__(self, "link", family.links[0])
        elif self.link not in family.links:
            message = f"the {self.family} family has no link {self.link}"
            raise TruedagError(message, None, f"Choose {format_list(family.links, 'or')}.")
        if self.se not in SE_TYPES[:3] and not self.cluster:
            message = f"there are no standard errors called {self.se}"
            raise TruedagError(message, None, suggest_closest_name(self.se, SE_TYPES))
        for expr in filter(None, (self.where, self.weights)):
            check_expression(expr)
        if self.formula.random:
            check_random_terms(self.formula, family, self.se, str(self.link), self.quadrature)

    def _check_formula(self) -> None:
        """Refuse syntax that the family cannot fit."""
        formula, family, name = self.formula, self.response_family, self.family
        zero = formula.zero
        for is_violated, message, hint in (
            (
                formula.binomial_counts and not family.is_binomial,
                f"cbind() is a binomial response, but the family is {name}",
                "Remove the family key.",
            ),
            (
                formula.survival and not family.is_survival,
                f"Surv() is a survival response, but the family is {name}",
                "Remove the family key.",
            ),
            (
                family.is_survival and not formula.survival,
                f"the {name} family needs a survival response",
                "Write Surv(time, event) ~ …",
            ),
            (
                (formula.strata or formula.onset) and not family.is_survival,
                f"strata() and after() need a survival family, not {name}",
                "Write Surv(time, event) ~ …, or use C() for a factor.",
            ),
            (
                zero and not family.is_zero_inflated,
                f"a | outside brackets starts the zero terms, which the {name} family lacks",
                'For a random effect, write (1 | school). For excess zeros, set family = "zip".',
            ),
            (
                zero and (zero.smooths or zero.random or zero.strata),
                "the zero terms cannot include a smooth, a random effect or strata()",
                "Use poly() for a curve, and C() for groups.",
            ),
            (
                formula.smooths and family.has_own_solver,
                f"the {name} family cannot fit a smooth",
                "Use poly() for a curve.",
            ),
            (
                formula.random and family.has_own_solver,
                f"the {name} family cannot fit a random effect",
                'Remove the term, and set se = "cluster(group)".',
            ),
            (
                family.is_ordinal and not formula.intercept,
                "the thresholds of an ordinal model replace its intercept",
                "Remove the - 1 or + 0.",
            ),
            (
                self.ties not in ("efron", "breslow"),
                f"ties cannot be {self.ties}",
                "Choose efron or breslow.",
            ),
        ):
            if is_violated:
                raise TruedagError(message, formula.response.span, hint)

    @property
    def response_family(self) -> Family:
        """The family that `family` names."""
        return FAMILIES[self.family]

    @property
    def link_function(self) -> Link:
        """The link that `link` names."""
        return LINKS[str(self.link)]

    @property
    def is_logistic(self) -> bool:
        """Whether this is a binomial regression with the logit link."""
        return self.response_family.is_binomial and self.link == "logit"

    @cached_property
    def cluster(self) -> str | None:
        """The column by which the errors are clustered."""
        match = _CLUSTER_PATTERN.fullmatch(self.se[:1000])
        return match and (match[1] or match[2])

    @property
    def se_type(self) -> str:
        """`se` without its argument: "model", "hc3", "hac" or "cluster"."""
        return "cluster" if self.cluster else self.se

    @cached_property
    def references(self) -> tuple[VariableReference, ...]:
        """The variables of the formula, `where`, `weights` and `se`."""
        references = [*self.formula.response_references, *self.formula.references]
        for expr in filter(None, (self.where, self.weights)):
            references += find_references(expr)
        if self.cluster:
            references.append(VariableReference(self.cluster, role="group"))
        return tuple(dict.fromkeys(references))

    @cached_property
    def _row_conditions(self) -> tuple[Expr, ...]:
        """As in R, a row with zero weight or zero trials is not counted."""
        counts = self.formula.binomial_counts
        trials = Infix(counts, ("+",), span=self.formula.response.span) if counts else None
        return tuple(filter(None, (self.where, self.weights, trials)))

    @property
    def is_iterative(self) -> bool:
        """Whether the family or a smooth needs iterations, unlike ordinary least squares."""
        return not self.response_family.is_least_squares or bool(self.formula.smooths)

    def plan_contrast(self, estimand: Estimand) -> ContrastPlan:
        """Find the terms that the contrast changes; see `build_contrast_plan`."""
        return build_contrast_plan(self.formula, estimand, str(self.link))

    @np.errstate(all="ignore")
    def build_data(
        self,
        batch: Batch,
        extra_references: Iterable[VariableReference] = (),
        absorbed: Term | None = None,
    ) -> ModelData:
        """Build the design, response and weights.

        Parameters
        ----------
        batch : Batch
        extra_references : iterable of VariableReference
            Rows in which one of these is missing are dropped too.
        absorbed : Term, optional
            A factor to fit by demeaning, without dummy columns.

        Returns
        -------
        ModelData
        """
        references = (*self.references, *extra_references)
        frame = ModelFrame.from_batch(batch, references, self._row_conditions)
        design = build_design(self.formula, frame, absorbed)
        data = build_model_data(design, self.response_family, self.weights)
        if self.cluster and (count := len(get_groups(batch, self.cluster))) > len(data.y):
            data.y = data.y.repeat(count, 0)  # the errors differ, even if the coefficients do not
            data.response_key = None
        return data

    def fit(
        self, batch: Batch, extra_references: Iterable[VariableReference] = ()
    ) -> RegressionFit:
        """Fit all of `batch` at once. The fit has one replicate if every input column has one."""
        return self.fit_data(self.build_data(batch, extra_references))

    @np.errstate(all="ignore")
    def fit_data(self, data: ModelData) -> RegressionFit:
        """Fit the design, response and weights that `build_data` returned."""
        family, link = self.response_family, self.link_function
        if not data.design.columns:
            message = "the formula has nothing to fit"
            raise TruedagError(message, self.formula.response.span, "Keep the intercept.")
        if self.formula.random:
            return fit_mixed_model(data, family, link, reml=self.reml, quadrature=self.quadrature)
        if family.has_own_solver:
            fit = family.fit_model(data, link, self)
        else:
            is_iterative = self.is_iterative
            solution = fit_irls(data, family, link) if is_iterative else fit_least_squares(data)
            fit = RegressionFit(data, solution, family, link, self.se_type, self.cluster)
        if self.cluster and isinstance(fit.dependence, ClusterDependence):
            cluster_counts = fit.broadcast_replicates(fit.dependence.count)
            fit.solution.failure[cluster_counts < 2] = Failure.TOO_FEW_ROWS
        return fit

    def _select_absorbed_term(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str]
    ) -> Term | None:
        family = self.response_family
        if family.has_own_solver or family.is_constrained(self.link_function):
            return None
        # A sandwich would ignore that a coupled dispersion parameter ties the levels together.
        if self.se != "model" and family.has_coupled_dispersion:
            return None
        exposure_terms = self.plan_contrast(estimand).terms if estimand else ()
        return select_absorbed_term(self.formula, batch, exposure_terms, terms)

    @np.errstate(all="ignore")
    def fit_and_estimate(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str] = ()
    ) -> tuple[RegressionFit, Estimates]:
        """As `estimate`, but fit all of `batch` at once, and return the fit too."""
        absorbed = self._select_absorbed_term(batch, estimand, terms)
        fit = self.fit_data(self.build_data(batch, (), absorbed))
        estimates = fit.summarize(estimand, terms)
        # A restricted likelihood cannot compare models whose fixed terms differ.
        is_restricted = self.formula.random and self.reml and fit.family.is_least_squares
        has_aic = batch.needs_aic and not is_restricted
        return fit, replace(estimates, aic=fit.aic) if has_aic else estimates

    def estimate(
        self, batch: Batch, estimand: Estimand | None, terms: Collection[str] = ()
    ) -> Estimates:
        """Fit `batch` in chunks, absorbing a large factor if possible, and keep only the estimates.

        Parameters
        ----------
        batch : Batch
        estimand : Estimand or None
        terms : collection of str
            The coefficients and parameters to report; "*" selects all.

        Returns
        -------
        Estimates
        """
        absorbed = self._select_absorbed_term(batch, estimand, terms)

        def count_cells(probe: Batch) -> int:
            data = self.build_data(probe, (), absorbed)
            design = data.design
            width, bases = len(design.columns) + 1, design.columns[design.unpenalized_count :]
            shared_count = sum(len(column) == 1 for column in bases)  # stored once for the batch
            cells = (width - shared_count) * batch.row_count + 2 * width * width
            if self.formula.random:
                cells += count_random_cells(data, self.response_family)
            return cells

        def estimate_chunk(chunk: Batch) -> Estimates:
            return self.fit_and_estimate(chunk, estimand, terms)[1]

        max_cells = _ITERATIVE_CHUNK_CELLS if self.is_iterative else _DIRECT_CHUNK_CELLS
        formula, is_plain = self.formula, has_plain_solver(self.response_family, self.link_function)
        if is_plain and not (formula.smooths or formula.random or absorbed):
            max_cells *= 2  # the rows are float32
        cache_key = (self.formula.text, max_cells, absorbed)
        chunk_size = get_chunk_size(batch, cache_key, count_cells, max_cells)
        return estimate_in_chunks(batch, estimate_chunk, chunk_size)
