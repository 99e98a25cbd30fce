"""The export of a lesson: results computed in advance over a grid of the page's settings."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from pathlib import Path
from typing import Any

from truedag import files
from truedag.errors import TruedagError, escape_control_characters, format_list
from truedag.explore.handlers import create_request_session
from truedag.explore.loading import read_spec_text
from truedag.explore.outline import build_outline
from truedag.explore.practice import generate_exercise
from truedag.explore.requests import MAX_ROWS, Request
from truedag.explore.serializers import JsonObject, serialize_analysis
from truedag.explore.session import USER_CANDIDATE_NAME, Session, create_candidate
from truedag.explore.standalone import compress_json, render_standalone_page
from truedag.graph.adjustment import iterate_minimal_sets

MAX_FILE_BYTES = 4_900_000
MAX_TOGGLED_TERMS = 6
MAX_REPLICATES = 500
# CPU seconds. The grid fills the budget; n and two params get three values if that fits the limit.
_TIME_BUDGET, _TIME_LIMIT = 3.0, 30.0
_GRID_BYTES = 3_800_000
_MAX_PARAM_VALUES, _MAX_SIZE_VALUES = 9, 5
_SIZE_FACTORS = (1, 4, 1 / 4, 2, 1 / 2)  # in order of priority
_EXERCISE_COUNTS = {4: 3, 5: 4, 6: 4, 7: 3, 8: 2}  # by node count
_EXERCISE_REPLICATES = 200
_LIVE_PAGE_HINT = "truedag explore has them all."


@dataclass(frozen=True)
class _Lesson:
    """A spec, with the terms that the exported page can toggle."""

    text: str
    outline: JsonObject
    toggled_terms: Sequence[str]
    replicates: int

    def compute_point(self, n: int, params: dict[str, Any]) -> str:
        """Analyze the spec's candidates and every adjustment set; return them compressed."""
        session = create_request_session(Request(text=self.text, n=n, params=params))
        analysis = serialize_analysis(session, session.run_analysis(self.replicates))
        for key in ("nodes", "extras"):
            analysis[key] = [term for term in analysis[key] if term in self.toggled_terms]
        analysis |= {"planned": self.replicates, "requested": self.replicates}
        subsets = list(self._analyze_subsets(session)) if session.unadjusted_formula else []
        return compress_json({"analysis": analysis, "subsets": subsets})

    def _analyze_subsets(self, session: Session) -> Iterator[JsonObject]:
        """Fit all the adjustment sets in one study, so that they share its simulated data."""
        subsets = {
            f"the set {{{', '.join(subset)}}}": subset
            for size in range(len(self.toggled_terms) + 1)
            for subset in combinations(self.toggled_terms, size)
        }
        candidates = (
            create_candidate(name, session.build_formula(subsets[name])) for name in subsets
        )
        session = replace(
            session, plan=replace(session.plan, candidates={}).add_candidate(*candidates)
        )
        analysis = serialize_analysis(session, session.run_analysis(self.replicates, repair=False))
        for candidate in analysis["candidates"]:
            rows = [
                row | {"key": "", "term": panel["term"]}
                for panel in analysis["panels"]
                for row in panel["rows"]
                if row["key"] == candidate["key"]
            ]
            adjusted = subsets[candidate["key"]]
            user_fields = {"key": "", "name": USER_CANDIDATE_NAME, "adjusted": adjusted}
            yield {"candidate": candidate | user_fields, "rows": rows}


def export_lesson(source: str, output_path: str) -> list[str]:
    """Write a spec's page, and practice exercises, as one HTML file.

    Parameters
    ----------
    source : str
        A spec's path, or the name of a bundled example.
    output_path : str
        Must end in ``.html``.

    Returns
    -------
    list of str
        A sentence for each thing that was left out. The page shows them too.
    """
    files.check_writable(output_path, ("html", "htm"), source)
    text = read_spec_text(source)
    lessons = [_compute_lesson(text), *_compute_exercises()]
    name = escape_control_characters(Path(source).stem)
    start = {"spec": {"name": name, "text": text}, "practiceSizes": list(_EXERCISE_COUNTS)}
    html = render_standalone_page(compress_json({"start": start, "lessons": lessons}))
    if len(html.encode()) > MAX_FILE_BYTES:
        message = f"the exported page would be over the limit of {MAX_FILE_BYTES:,} bytes"
        raise TruedagError(message, hint="Remove some nodes or candidates.")
    files.write_atomically(output_path, html)
    return list(lessons[0]["outline"]["notes"])


def _prepare_lesson(text: str, max_replicates: int) -> tuple[_Lesson, list[str]]:
    """Choose the replicate count and the terms to toggle, and describe what they omit."""
    session = create_request_session(Request(text=text))
    outline, terms, spec = build_outline(text), list(session.adjustable_terms), session.spec
    notes = []
    if len(terms) > MAX_TOGGLED_TERMS:
        assert spec.question
        # A valid set must stay within reach; then come the causes of the exposure or the outcome.
        exposures, outcome = spec.question.exposures, spec.question.outcome
        valid_set = next(iterate_minimal_sets(spec.dag, exposures, outcome), frozenset())
        ancestors = spec.dag.find_ancestors([*exposures, outcome]) - spec.dag.latent
        terms.sort(
            key=lambda t: (t not in valid_set, t not in outline["adjusted"], t not in ancestors)
        )
        terms, omitted = terms[:MAX_TOGGLED_TERMS], terms[MAX_TOGGLED_TERMS:]
        notes.append(f"In this file, {format_list(omitted)} cannot be clicked. {_LIVE_PAGE_HINT}")
    replicates = min(spec.replicates, max_replicates)
    ordered_terms = [term for term in session.adjustable_terms if term in terms]
    return _Lesson(text, outline, ordered_terms, replicates), notes


def _compute_lesson(text: str) -> JsonObject:
    lesson, notes = _prepare_lesson(text, MAX_REPLICATES)
    outline = lesson.outline
    sizes, *values = _choose_grid(outline, *_measure_point(lesson))
    points, failure_count = {}, 0
    for positions in product(*(range(len(axis)) for axis in (sizes, *values))):
        params = json.loads(json.dumps(outline["params"]))
        changed = {}
        for slider, axis, position in zip(outline["sliders"], values, positions[1:], strict=True):
            if (value := axis[position]) != slider["value"]:
                name, index = slider["name"], slider["index"]
                if index is not None:
                    params[name][index] = value
                changed[name] = value if index is None else params[name]
        try:
            points[",".join(map(str, positions))] = lesson.compute_point(
                int(sizes[positions[0]]), changed
            )
        except TruedagError:
            failure_count += 1
    sliders = [
        slider | {"values": axis} for slider, axis in zip(outline["sliders"], values, strict=True)
    ]
    fixed = ["n"] if len(sizes) == 1 else []
    fixed += dict.fromkeys(slider["name"] for slider in sliders if len(slider["values"]) == 1)
    if fixed:
        notes.append(f"In this file, {format_list(fixed)} cannot be changed. {_LIVE_PAGE_HINT}")
    if failure_count:
        notes.append(f"The model is invalid at {failure_count:,} of the sliders' combinations.")
    notes.append(
        f"This file holds results for {len(points):,} settings of the sliders, "
        f"with {lesson.replicates:,} data sets each."
    )
    additions = {"sizes": sizes, "sliders": sliders, "notes": [*outline["notes"], *notes]}
    return {"text": text, "outline": outline | additions, "points": points}


def _measure_point(lesson: _Lesson) -> tuple[float, int]:
    """Return the CPU seconds and the bytes of one grid point."""
    for _ in range(2):  # the first call also pays for imports
        start_time = time.process_time()
        size = len(lesson.compute_point(lesson.outline["n"], {}))
        if (seconds := time.process_time() - start_time) > _TIME_BUDGET:
            break
    return seconds, size


def _choose_grid(outline: JsonObject, point_seconds: float, point_bytes: int) -> list[list[float]]:
    """Return the values of n and of each slider, adding values in turn while the budgets last."""
    n = outline["n"]
    sizes = [round(n * factor) for factor in _SIZE_FACTORS]
    choices = [[size for size in sizes if size == n or 10 <= size <= MAX_ROWS][:_MAX_SIZE_VALUES]]
    choices += (_rank_slider_values(slider) for slider in outline["sliders"])
    counts = [1] * len(choices)

    def fits_budget(seconds: float) -> bool:
        # About half of a point's time grows with n.
        size_cost = sum((1 + size / n) / 2 for size in choices[0][: counts[0]])
        is_fast = point_seconds * size_cost * math.prod(counts[1:]) <= seconds
        return is_fast and point_bytes * math.prod(counts) <= _GRID_BYTES

    for count in range(2, _MAX_PARAM_VALUES + 1):
        for axis in (*range(1, len(choices)), 0):
            if counts[axis] == count - 1 < len(choices[axis]):
                counts[axis] += 1
                if not fits_budget(_TIME_LIMIT if count <= 3 and axis <= 2 else _TIME_BUDGET):
                    counts[axis] -= 1
    return [sorted(values[:count]) for values, count in zip(choices, counts, strict=True)]


def _rank_slider_values(slider: JsonObject) -> list[float]:
    """List the spec's value, 0 or the minimum, the maximum, then steps in the widest gaps."""
    low, high, step = slider["low"], slider["high"], slider["step"]
    steps = {round((low + (high - low) * index / 8) / step) for index in range(9)}
    remaining = {min(max(float(f"{count * step:.12g}"), low), high) for count in steps}
    ranked = list(dict.fromkeys([slider["value"], 0.0 if low < 0 < high else low, high]))
    while remaining := remaining - {*ranked}:
        ranked.append(max(remaining, key=lambda v: (min(abs(v - other) for other in ranked), v)))
    return ranked


def _compute_exercises() -> Iterator[JsonObject]:
    for size, count in _EXERCISE_COUNTS.items():
        for seed in range(count):
            lesson, _ = _prepare_lesson(generate_exercise(size, seed), _EXERCISE_REPLICATES)
            n = lesson.outline["n"]
            outline, points = lesson.outline | {"sizes": [n]}, {"0": lesson.compute_point(n, {})}
            yield {"text": lesson.text, "size": size, "outline": outline, "points": points}
