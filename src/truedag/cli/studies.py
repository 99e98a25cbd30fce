"""The commands that simulate many data sets: analyze, sweep and power."""

import logging
import sys
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option
lazy from distributed import Client

from truedag.cli import options as o
from truedag.cli.progress import show_progress
from truedag.cli.question import QuestionOptions
from truedag.errors import TruedagError, escape_control_characters, suggest_closest_name
lazy from truedag.api.model import Model


@dataclass(frozen=True)
class StudyOptions:
    """The arguments that every study takes."""

    spec: o.SpecName
    candidate: o.Formulas = None
    n: o.Rows = None
    replicates: o.Replicates = None
    seed: o.Seed = None
    params: o.Params = None
    workers: Annotated[int | None, Option(help="Threads; by default, one for each core.")] = None
    scheduler: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Run on this Dask cluster, with the same result."),
    ] = None
    as_json: o.AsJson = False
    report: o.Report = None
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="F",
            help="Save the result (.json), or its table (.csv, .parquet).",
        ),
    ] = None

    @contextmanager
    def prepare_study(self, question: QuestionOptions) -> Iterator[tuple[Model, dict[str, Any]]]:
        """Yield the model and the keywords of its study, after validating the output paths."""
        model = question.apply_to(o.load_model(self.spec, self.params), self.candidate)
        o.check_output(self.report, o.REPORT_EXTENSIONS, self.spec)
        o.check_output(self.output, ("json", *o.TABLE_EXTENSIONS), self.spec)
        keywords = {key: vars(self)[key] for key in ("n", "replicates", "seed", "workers")}
        with (
            _connect_to_scheduler(self.scheduler) as executor,
            show_progress("Simulating") as progress,
        ):
            yield model, {**keywords, "executor": executor, "progress": progress}


def analyze(
    study: StudyOptions,
    question: QuestionOptions,
    strict: Annotated[
        bool, Option("--strict", help="Exit with 1 if a candidate has a fault.")
    ] = False,
) -> None:
    """Compare each candidate with the true effect, and name its bias.

    Example: truedag analyze collider --set effect=0.3
    """
    with study.prepare_study(question) as (model, keywords):
        result = model.analyze(**keywords)
    o.emit_result(result, study.as_json, study.report, study.output)
    if strict and not result.record.passes:
        raise Exit(1)


def sweep(
    study: StudyOptions,
    question: QuestionOptions,
    vary: Annotated[
        list[str],
        Option(
            metavar="NAME=VALUES", help="n or a param, over 1,2,3 or start:stop:step. Repeatable."
        ),
    ],
    checkpoint: Annotated[
        Path | None, Option(metavar="DIR", help="Keep finished cells here, and resume from them.")
    ] = None,
    x: Annotated[
        str | None, Option("--x", "-x", metavar="NAME", help="The x axis of the report's plots.")
    ] = None,
) -> None:
    """Repeat the analysis over sample sizes and params.

    Example: truedag sweep collider --vary n=50,100 --vary effect=0:1:0.25
    """
    axes: dict[str, list[float]] = {}
    for name, text in o.parse_assignments(vary, "--vary"):
        axes.setdefault(name, []).extend(o.parse_sweep_values(name, text))
    if x is not None and x not in axes:
        raise TruedagError(f"--x {x} is not varied", hint=suggest_closest_name(x, axes))
    with study.prepare_study(question) as (model, keywords):
        result = model.sweep(axes, checkpoint=checkpoint, **keywords)
    o.emit_result(result, study.as_json, study.report, study.output, x=x)


def power(
    study: StudyOptions,
    question: QuestionOptions,
    target: Annotated[float, Option(help="The power to reach.")] = 0.8,
    alpha: Annotated[float, Option(help="The level of the two-sided test.")] = 0.05,
    over: Annotated[
        str | None,
        Option(metavar="NAME", help="Search over a group's count, GROUP.size or a param, not n."),
    ] = None,
    max_n: Annotated[
        int, o.define_integer_option(help="The largest n to try. The search starts at --n.")
    ] = 1_000_000,
) -> None:
    """Find the rows, clusters or effect that give the target power.

    Example: truedag power confounder --target 0.9
    """
    with study.prepare_study(question) as (model, keywords):
        result = model.power(target, over=over, alpha=alpha, max_n=max_n, **keywords)
    o.emit_result(result, study.as_json, study.report, study.output)


@contextmanager
def _connect_to_scheduler(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    try:
        client: Any = Client(address, timeout=10)  # type: ignore[no-untyped-call]
    except ImportError:
        hint = 'Install it from the checkout: pip install ".[dask]"'
        raise TruedagError("--scheduler needs Dask", hint=hint) from None
    except (OSError, ValueError) as error:
        hint = "Give the address that `dask scheduler` prints."
        raise TruedagError(f"cannot reach a scheduler at {address}: {error}", hint=hint) from None
    for logger in ("distributed", "distributed.client"):  # a lost scheduler is one error line
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    with client:
        if not client.nthreads():
            notice = (
                f"The scheduler has no workers, so this waits. Start one: dask worker {address}"
            )
            print(escape_control_characters(notice), file=sys.stderr)
        yield client.get_executor(pure=False)
