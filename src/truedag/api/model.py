"""The public model."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from typing import Any, Unpack

lazy import pandas as pd
lazy from matplotlib.figure import Figure

from truedag import files
from truedag.api.graph import Graph
from truedag.api.keywords import (
    Candidates,
    EstimandKeywords,
    Names,
    QuestionKeywords,
    SpecKeywords,
    expose_keywords,
)
from truedag.api.results import Analysis, Power, Sweep
from truedag.errors import TruedagError
from truedag.estimand.definition import EffectKind
from truedag.graph.dag import normalize_names
from truedag.identification.projection import project_graph
from truedag.io.options import MissingValues, ReadOptions
from truedag.messages.adjustment import Adjustment
from truedag.messages.model_adjustment import summarize_model_adjustment
from truedag.parallel import ProgressCallback, Workers, limit_blas_threads
from truedag.simulation.counterfactual import build_estimand
from truedag.simulation.effect import Effect, compute_true_effect
from truedag.simulation.param_solver import solve_params
from truedag.simulation.sampler import Sampler
from truedag.simulation.streams import choose_seed
from truedag.spec import serialization
from truedag.spec.build import build_spec
from truedag.spec.from_graph import build_spec_from_graph
from truedag.spec.model import Spec
from truedag.spec.overrides import (
    merge_assignments,
    override_interventions,
    override_nodes,
    override_params,
    override_question,
)
from truedag.study import samples
from truedag.study.analysis import run_analysis
from truedag.study.plan import resolve_row_count
from truedag.study.power import DEFAULT_MAX_N, find_sample_sizes
from truedag.study.sweep import run_sweep
lazy from truedag.api.data_results import DagTest, DataFit
lazy from truedag.empirical.calibration.spec_calibration import calibrate_spec
lazy from truedag.empirical.candidate_fits import fit_candidates
lazy from truedag.empirical.independence.graph_validation import validate_graph
lazy from truedag.render.export import export_table
lazy from truedag.render.graph.mechanisms import prepare_model_graph
lazy from truedag.render.notebook import render_model_html
lazy from truedag.render.plots.samples import plot_sample
lazy from truedag.study.answer_key import assign_seeds, build_answer_key


class Model:
    """An immutable structural causal model, with a question and candidate analyses.

    The keywords are the keys of a TOML spec.

    Parameters
    ----------
    nodes : mapping
        Each variable's equation, Python function or table of keys.
    title, description : str, optional
        Shown in results and reports.
    n : int, default 500
        Rows in one data set, before selection.
    replicates : int, default 2000
        Data sets in a study.
    seed : int, optional
        Without one, a seed is drawn and reported.
    select : str, optional
        The condition under which a row reaches the data.
    propose : bool, default False
        Whether to add the proposed candidates to those listed.
    params : mapping, optional
        Named numbers, lists of numbers, or targets to solve for.
    groups : mapping, optional
        The clusters of rows.
    do : mapping, optional
        Interventions, as in `Model.do`.
    question : mapping, optional
        The estimand, with the keys of `Model.ask`.
    candidates : mapping, optional
        Each analysis: a formula, a table of keys or a Python function.
    recover : mapping, optional
        Coefficients or fitted parameters, each with its true value.
    format : int, default 1
        The version of the spec format.

    Raises
    ------
    TruedagError
        If the spec is invalid.

    Examples
    --------
    >>> model = Model(nodes={"x": "normal(0, 1)", "y": "0.5 * x + normal(0, 1)"})
    >>> model.effect("x", "y").value
    0.5
    """

    @expose_keywords(SpecKeywords)
    def __init__(
        self, nodes: Mapping[str, Any] | None = None, **keys: Unpack[SpecKeywords]
    ) -> None:
        self._spec = solve_params(build_spec({"nodes": nodes, **keys}))

    @classmethod
    def from_spec(cls, source: Spec | Graph) -> Model:
        """Create a model from a validated spec, or from a graph, which gets linear equations."""
        model = cls.__new__(cls)
        spec = build_spec_from_graph(source.dag) if isinstance(source, Graph) else source
        model._spec = solve_params(spec)
        return model

    @property
    def spec(self) -> Spec:
        """The validated spec."""
        return self._spec

    @property
    def title(self) -> str:
        """The heading of results."""
        return self.spec.title

    @property
    def description(self) -> str:
        """The spec's description."""
        return self.spec.description

    @property
    def params(self) -> dict[str, float | list[float]]:
        """A copy of the params' values, by name."""
        return {k: list(v) if isinstance(v, list) else v for k, v in self.spec.params.items()}

    @property
    def graph(self) -> Graph:
        """The graph of one row, with selection as a node and a shared past as bidirected edges."""
        return Graph(project_graph(self.spec))

    def set(self, values: Mapping[str, Any] | None = None, /, **params: Any) -> Model:
        """Return the model with other values for some params.

        Parameters
        ----------
        values : mapping, optional
            For names that are not Python identifiers.
        **params : float or list of float

        Returns
        -------
        Model
        """
        return self.from_spec(override_params(self.spec, merge_assignments(values, params)))

    def do(self, values: Mapping[str, Any] | None = None, /, **nodes: Any) -> Model:
        """Return the model under an intervention.

        Parameters
        ----------
        values : mapping, optional
            For names that are not Python identifiers.
        **nodes : float or str
            A number, a level, or an equation such as "x + 1".

        Returns
        -------
        Model
        """
        return self.from_spec(override_interventions(self.spec, merge_assignments(values, nodes)))

    def define(self, values: Mapping[str, Any] | None = None, /, **nodes: Any) -> Model:
        """Return the model with nodes added or replaced.

        Parameters
        ----------
        values : mapping, optional
            For names that are not Python identifiers.
        **nodes : str, callable or mapping
            An equation or a function, which keeps the node's other keys, or a table of keys.

        Returns
        -------
        Model
        """
        return self.from_spec(override_nodes(self.spec, merge_assignments(values, nodes)))

    @expose_keywords(EstimandKeywords)
    def ask(
        self,
        exposure: Names | None = None,
        outcome: str | None = None,
        *,
        effect: EffectKind | None = None,
        candidates: Candidates | None = None,
        **question: Unpack[EstimandKeywords],
    ) -> Model:
        """Return the model with another question or other candidates.

        A keyword that is None keeps the spec's value.

        Parameters
        ----------
        exposure : str or sequence of str, optional
            The node, or nodes, to intervene on. A new exposure resets `contrast`.
        outcome : str, optional
            A new outcome resets `scale` and drops the candidates.
        effect : str, optional
            "total", "direct", "indirect", "natural_direct", "natural_indirect" or
            "controlled_direct".
        candidates : mapping or sequence, optional
            Formulas, tables of keys or Python functions.
        contrast : sequence, optional
            The exposure's low and high value: numbers, levels or equations such as "x + 1".
        scale : {"difference", "log_ratio", "log_odds"}, optional
        horizon : float, optional
            Time steps from the change to the outcome or, for an event time, the follow-up time.
        population : str, optional
            The rows to average over: a condition such as "x == 1" (the ATT), "compliers(z)"
            (the LATE) or "cutoff(r, 0)".
        mediator : str or sequence of str, optional
            The mediators of a natural or controlled effect.
        mediator_value : float or str, optional
            The value at which a controlled direct effect fixes them.
        conditional : bool, optional
            Whether to compare each row's conditional mean on the scale, and then average.
        summary : {"risk", "restricted_mean", "hazard"}, optional
            What to compare of an event time.

        Returns
        -------
        Model
        """
        spec = override_question(
            self.spec, candidates, exposure=exposure, outcome=outcome, effect=effect, **question
        )
        return self if spec is self.spec else self.from_spec(spec)

    def sample(
        self,
        n: int | None = None,
        seed: int | None = None,
        latent: bool = False,
        *,
        workers: int | None = None,
    ) -> pd.DataFrame:
        """Simulate one data set: the first of any study with this seed.

        Parameters
        ----------
        n, seed : int, optional
            Override the spec's.
        latent : bool, default False
            Whether to include the unobserved nodes.
        workers : int, optional
            The number of threads; by default, one for each core.

        Returns
        -------
        pandas.DataFrame
            With the seed in `.attrs["seed"]`.
        """
        spec = self.spec
        return samples.sample_data_set(
            spec, resolve_row_count(spec, n), self._resolve_seed(seed), latent, Workers(workers)
        )

    def write_datasets(
        self,
        directory: files.PathLike,
        count: int,
        *,
        n: int | None = None,
        seed: int | None = None,
        latent: bool = False,
    ) -> pd.DataFrame:
        """Write a data set for each student, and an answer key.

        Parameters
        ----------
        directory : str or path-like
            Receives data_01.csv, data_02.csv and so on, and answer_key.csv. It must be new or
            empty.
        count : int
            The number of data sets.
        n, seed, latent
            As in `sample`. The data sets have consecutive seeds, from `seed`.

        Returns
        -------
        pandas.DataFrame
            The answer key: for each file and candidate, the seed, the truth, the verdict, and the
            estimate with its interval in that file.
        """
        spec, row_count = self.spec, resolve_row_count(self.spec, n)
        seeds = assign_seeds(count, self._resolve_seed(seed))
        with files.create_directory_atomically(directory) as temporary_directory:
            for name, file_seed in seeds.items():
                export_table(self.sample(n, file_seed, latent), temporary_directory / name)
            answer_key = build_answer_key(spec, row_count, seeds)
            export_table(answer_key, temporary_directory / "answer_key.csv")
        return answer_key

    @expose_keywords(QuestionKeywords)
    def potential_outcomes(
        self,
        n: int | None = None,
        seed: int | None = None,
        latent: bool = False,
        **question: Unpack[QuestionKeywords],
    ) -> "pd.DataFrame":  # noqa: UP037
        """Simulate one data set, with each row's outcome at both ends of the contrast.

        Parameters
        ----------
        n, seed, latent
            As in `sample`.
        **question
            The keywords of `ask`.

        Returns
        -------
        pandas.DataFrame
            For the outcome y, the added columns are y_0, y_1 and y_effect.
        """
        spec = self.ask(**question).spec
        return samples.sample_potential_outcomes(
            spec, resolve_row_count(spec, n), self._resolve_seed(seed), latent
        )

    @expose_keywords(EstimandKeywords)
    def effect(
        self,
        exposure: Names | None = None,
        outcome: str | None = None,
        effect: EffectKind | None = None,
        *,
        n: int | None = None,
        seed: int | None = None,
        candidates: Candidates | None = None,
        **question: Unpack[EstimandKeywords],
    ) -> Effect:
        """Compute the true effect, by intervention on the model.

        Parameters
        ----------
        exposure, outcome, effect, candidates, **question
            As in `ask`.
        n : int, optional
            The row count, which matters only with groups or time.
        seed : int, optional
            For an effect that must be simulated.

        Returns
        -------
        Effect
            With `.value`, its Monte Carlo standard error `.mcse`, and `.exact`.
        """
        spec = self.ask(exposure, outcome, effect=effect, candidates=candidates, **question).spec
        with limit_blas_threads():
            sampler = Sampler(spec, resolve_row_count(spec, n))
            return compute_true_effect(sampler, build_estimand(sampler), self._resolve_seed(seed))

    @expose_keywords(QuestionKeywords)
    def adjust(
        self, check: Names | None = None, **question: Unpack[QuestionKeywords]
    ) -> Adjustment:
        """Find the valid adjustment sets, through lags, groups and selection too.

        Parameters
        ----------
        check : str or sequence of str, optional
            An adjustment set to check.
        **question
            The keywords of `ask`.

        Returns
        -------
        Adjustment
            As from `Graph.adjust`.
        """
        return summarize_model_adjustment(
            self.ask(**question).spec, None if check is None else normalize_names(check)
        )

    @expose_keywords(QuestionKeywords)
    def analyze(
        self,
        n: int | None = None,
        replicates: int | None = None,
        seed: int | None = None,
        *,
        workers: int | None = None,
        executor: Executor | None = None,
        progress: ProgressCallback | None = None,
        **question: Unpack[QuestionKeywords],
    ) -> Analysis:
        """Fit each candidate to many simulated data sets, and compare it with the true effect.

        Parameters
        ----------
        n, replicates, seed : int, optional
            Override the spec's.
        workers : int, optional
            The number of threads; by default, one for each core. It never changes the result.
        executor : concurrent.futures.Executor, optional
            Runs the batches, on a cluster for example.
        progress : callable, optional
            Called with the completed fraction.
        **question
            The keywords of `ask`.

        Returns
        -------
        Analysis
        """
        execution = Workers(workers, executor, progress)
        return Analysis(
            run_analysis(
                self.ask(**question).spec, n, replicates, self._resolve_seed(seed), execution
            )
        )

    @expose_keywords(QuestionKeywords)
    def sweep(
        self,
        vary: Mapping[str, Iterable[float]],
        *,
        n: int | None = None,
        replicates: int | None = None,
        seed: int | None = None,
        checkpoint: files.PathLike | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
        progress: ProgressCallback | None = None,
        **question: Unpack[QuestionKeywords],
    ) -> Sweep:
        """Run an analysis for each combination of values.

        Parameters
        ----------
        vary : mapping
            The values of "n" or of any param.
        checkpoint : str or path-like, optional
            A directory that stores finished cells, from which a later call resumes.
        n, replicates, seed, workers, executor, progress, **question
            As in `analyze`.

        Returns
        -------
        Sweep
        """
        spec, execution = self.ask(**question).spec, Workers(workers, executor, progress)
        checkpoint_directory = None if checkpoint is None else files.normalize_path(checkpoint)
        return Sweep(run_sweep(spec, vary, n, replicates, seed, execution, checkpoint_directory))

    @expose_keywords(QuestionKeywords)
    def power(
        self,
        target: float = 0.8,
        *,
        over: str | None = None,
        alpha: float = 0.05,
        n: int | None = None,
        max_n: int = DEFAULT_MAX_N,
        replicates: int | None = None,
        seed: int | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
        progress: ProgressCallback | None = None,
        **question: Unpack[QuestionKeywords],
    ) -> Power:
        """Find the smallest sample size at which each candidate reaches a target power.

        Parameters
        ----------
        target : float, default 0.8
        over : str, optional
            What to search over, if not n: a group ("clinic") for the number of clusters,
            "clinic.size" for the cluster size, or a param for the smallest detectable effect.
        alpha : float, default 0.05
            The level of the two-sided test.
        n : int, optional
            The row count at which the search starts.
        max_n : int, default 1,000,000
            The row count at which it stops.
        replicates, seed, workers, executor, progress, **question
            As in `analyze`.

        Returns
        -------
        Power
        """
        spec, execution = self.ask(**question).spec, Workers(workers, executor, progress)
        return Power(
            find_sample_sizes(
                spec, target, n, replicates, self._resolve_seed(seed), execution, max_n, over, alpha
            )
        )

    @expose_keywords(QuestionKeywords)
    def fit(
        self,
        data: Any,
        *,
        seed: int | None = None,
        missing_values: MissingValues | None = None,
        decimal: str | None = None,
        date_format: str | None = None,
        sheet: str | int | None = None,
        **question: Unpack[QuestionKeywords],
    ) -> "DataFit":  # noqa: UP037
        """Fit each candidate to real data.

        Parameters
        ----------
        data : DataFrame, mapping, str or path-like
            A table, or the path of one.
        seed : int, optional
            For the methods that draw random numbers.
        missing_values : str, number, iterable or mapping, optional
            Codes for missing values, for all columns or by column; "none" if there is no code.
        decimal : {".", ","}, optional
            The decimal mark of a text file.
        date_format : str, optional
            A `strptime` format, such as "%d/%m/%Y".
        sheet : str or int, optional
            The name of a workbook's sheet, or its number from 1.
        **question
            The keywords of `ask`.

        Returns
        -------
        DataFit
        """
        spec, seed = self.ask(**question).spec, self._resolve_seed(seed)
        options = ReadOptions(missing_values, decimal, date_format, sheet)
        return DataFit(fit_candidates(spec, data, seed, options), spec)

    def test(
        self,
        data: Any,
        *,
        alpha: float = 0.05,
        missing_values: MissingValues | None = None,
        decimal: str | None = None,
        date_format: str | None = None,
        sheet: str | int | None = None,
    ) -> DagTest:
        """Test the graph's implied conditional independencies on real data.

        Parameters
        ----------
        data, missing_values, decimal, date_format, sheet
            As in `fit`.
        alpha : float, default 0.05
            The family-wise type I error rate.

        Returns
        -------
        DagTest
        """
        options = ReadOptions(missing_values, decimal, date_format, sheet)
        return DagTest(validate_graph(self.spec, data, alpha, options))

    def calibrate(
        self,
        data: Any,
        *,
        missing_values: MissingValues | None = None,
        decimal: str | None = None,
        date_format: str | None = None,
        sheet: str | int | None = None,
    ) -> Model:
        """Return a model with this graph and with equations fitted to real data.

        Parameters
        ----------
        data, missing_values, decimal, date_format, sheet
            As in `fit`.

        Returns
        -------
        Model
        """
        options = ReadOptions(missing_values, decimal, date_format, sheet)
        return self.from_spec(calibrate_spec(self.spec, data, options))

    def draw(
        self, path: files.PathLike | None = None, adjust: Names | None = None, **options: Any
    ) -> bytes:
        """Draw the graph, with its lagged edges.

        Parameters
        ----------
        path, adjust, **options
            As in `Graph.draw`.

        Returns
        -------
        bytes
        """
        question = self.spec.question
        if question and question.effect in ("direct", "natural_direct", "controlled_direct"):
            options.setdefault("effect", "direct")
        is_own_question = not any(options.get(key) for key in ("exposure", "outcome"))
        adjusted = normalize_names(adjust or ()) if is_own_question else None
        dag, marked = prepare_model_graph(self.spec, adjusted)
        return Graph(dag).draw(
            path, adjust, lagged=self.spec.lagged_edges, marked=marked, **options
        )

    def plot(
        self, kind: str = "pairs", *, n: int | None = None, seed: int | None = None, **options: Any
    ) -> Figure:
        """Plot one simulated data set.

        Parameters
        ----------
        kind : {"pairs", "histograms", "series"}
        n, seed : int, optional
            As in `sample`.
        **options
            The options of that kind.

        Returns
        -------
        matplotlib.figure.Figure
        """
        return plot_sample(self.sample(n, seed), kind, spec=self.spec, **options)

    def to_dict(self) -> dict[str, Any]:
        """Return the spec with the keys of the TOML. A Python function appears as its name."""
        return serialization.to_plain_document(self.spec)

    def to_toml(self) -> str:
        """Return the spec as TOML text."""
        return serialization.serialize_spec(self.spec)

    def save(self, path: files.PathLike) -> None:
        """Save the spec.

        Parameters
        ----------
        path : str or path-like
            A .toml file or, for the graph alone, a .dagitty or .txt file.
        """
        as_toml = files.check_extension(path, ("toml", "dagitty", "txt")) == "toml"
        if not as_toml and self.spec.lagged_edges:
            raise TruedagError(
                "dagitty text cannot represent lagged edges", hint="Save as TOML, or draw it."
            )
        files.write_atomically(path, self.to_toml() if as_toml else self.graph.to_dagitty())

    def _resolve_seed(self, seed: int | None) -> int:
        return choose_seed(seed, self.spec.seed)

    def __repr__(self) -> str:
        title = f" {self.title!r}" if self.title else ""
        return f"<Model{title} of {len(self.spec.nodes)} nodes>"

    def _repr_html_(self) -> str:
        return render_model_html(self.spec, self.draw().decode())


def load(source: files.PathLike) -> Model:
    """Load a model.

    Parameters
    ----------
    source : str or path-like
        A TOML file, a dagitty, DOT or GML file, or the name of a bundled example.

    Returns
    -------
    Model
    """
    return Model.from_spec(serialization.load_spec(source))


def loads(text: str) -> Model:
    """Parse a model.

    Parameters
    ----------
    text : str
        TOML or graph text.

    Returns
    -------
    Model
    """
    return Model.from_spec(serialization.parse_spec(text))


def examples() -> dict[str, str]:
    """Return the TOML text of each bundled spec, by name."""
    return {name: files.read_text(path) for name, path in serialization.list_examples().items()}
