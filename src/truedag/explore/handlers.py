"""The handler of each API endpoint: from the page's state to a JSON response."""

import io
import json
import time
from collections.abc import Callable
from dataclasses import replace

from truedag.errors import TruedagError
from truedag.explore import requests as limits
from truedag.explore.editing.document import SpecDocument, convert_to_toml, create_item, set_key
from truedag.explore.editing.operations import apply_edit
from truedag.explore.loading import load_within_limits
from truedag.explore.outline import build_outline
from truedag.explore.practice import generate_exercise
from truedag.explore.requests import Request
from truedag.explore.serializers import JsonObject, serialize_analysis, serialize_errors
from truedag.explore.session import (
    USER_CANDIDATE_NAME,
    Session,
    apply_question,
    create_session,
    extract_saved_adjustment,
    override_keys,
)
from truedag.parallel import ProgressCallback
from truedag.spec.limits import validate_integer
from truedag.spec.overrides import override_params
lazy from truedag.render.export import write_csv


def create_request_session(request: Request) -> Session:
    """Plan the study for `request` within the page's limits, without the user's candidate."""
    spec, _ = extract_saved_adjustment(load_within_limits(request.text).spec)
    n = min(spec.n, limits.MAX_ROWS) if request.n is None else request.n
    n = validate_integer("n", n, 1, limits.MAX_ROWS)
    replicate_limit = max(limits.MAX_CELLS // (n * len(spec.nodes)), limits.MIN_REPLICATES)
    overrides: dict[str, object] = {
        "n": n,
        "replicates": min(spec.replicates, limits.MAX_REPLICATES, replicate_limit),
        "seed": request.seed if spec.seed is None else spec.seed,
    }
    spec = override_keys(override_params(spec, request.params), overrides)
    spec, refusals = apply_question(spec, request.exposure, request.outcome, request.effect)
    if spec.seed is None:  # a new question rebuilds a dagitty graph's spec
        spec = override_keys(spec, overrides)
    session = create_session(spec)
    return replace(session, refusals=refusals | session.refusals)


def _create_user_session(request: Request) -> Session:
    return create_request_session(request).add_user_candidate(request.adjust)


def _run_analysis(request: Request, progress: ProgressCallback) -> JsonObject:
    start_time = time.perf_counter()
    session = _create_user_session(request)
    planned = session.spec.replicates
    replicates = min(request.replicates or planned, planned)
    record = session.run_analysis(replicates, progress, preview=replicates < planned)
    return serialize_analysis(session, record) | {
        "elapsedMs": 1000 * (time.perf_counter() - start_time),
        "planned": planned,
        "requested": load_within_limits(request.text).spec.replicates,
    }


def _edit_spec(request: Request, progress: ProgressCallback) -> JsonObject:
    if request.edit is None:
        raise TruedagError("the request has no edit")
    result = apply_edit(request.text, request.edit, lambda text: load_within_limits(text).spec)
    return {"text": result.text, "notices": result.notices, "outline": build_outline(result.text)}


def _render_spec(request: Request, progress: ProgressCallback) -> JsonObject:
    """Write the page's settings into the spec's own text, which keeps its comments."""
    session, original = _create_user_session(request), load_within_limits(request.text).spec
    spec, document = session.spec, SpecDocument(convert_to_toml(request.text, original))
    for key in ("n", "replicates", "seed"):
        if getattr(spec, key) != getattr(original, key):
            set_key(document.root, key, getattr(spec, key))
    for name, value in request.params.items():
        document.get_table("params")[name] = create_item(value)
    for key in ("question", "candidates", "recover"):
        old, new = original.document.get(key, {}), spec.document.get(key, {})
        table = document.get_table(key, create=bool(new))
        for name in old.keys() - new.keys():
            table.pop(name, None)
        table.update({name: create_item(new[name]) for name in new if new[name] != old.get(name)})
    if session.is_user_candidate_new or session.adjustment_set:
        candidates = document.get_table("candidates", create=True)
        if spec.propose and not candidates:
            set_key(document.root, "propose", True)
        is_name_taken = USER_CANDIDATE_NAME in candidates
        name = str(session.user_candidate) if is_name_taken else USER_CANDIDATE_NAME
        candidates[name] = create_item(session.build_formula(session.adjustment_set))
    for key in ("candidates", "recover"):
        if not document.get_table(key):
            set_key(document.root, key, None)
    return {"file": document.serialize_text()}


def _render_data(request: Request, progress: ProgressCallback) -> JsonObject:
    write_csv(_create_user_session(request).build_model().sample(), file := io.BytesIO())
    return {"file": file.getvalue().decode()}


def _render_report(request: Request, progress: ProgressCallback) -> JsonObject:
    return {"file": _create_user_session(request).build_model().analyze(progress=progress).report()}


HANDLERS: dict[str, Callable[[Request, ProgressCallback], JsonObject]] = {
    "outline": lambda request, _: build_outline(request.text),
    "practice": lambda request, _: {"text": generate_exercise(request.size, request.seed)},
    "analysis": _run_analysis,
    "edit": _edit_spec,
    "spec": _render_spec,
    "data": _render_data,
    "report": _render_report,
}


def handle_request(endpoint: str, request: Request, progress: ProgressCallback) -> str:
    """Run an endpoint's handler.

    Parameters
    ----------
    endpoint : str
        A key of `HANDLERS`.
    request : Request
        The page's state.
    progress : callable
        Called with the completed fraction; it may raise to cancel the job.

    Returns
    -------
    str
        One line of JSON. Invalid input gives an object with the key ``errors``.
    """
    try:
        response = HANDLERS[endpoint](request, progress)
    except TruedagError as error:
        response = serialize_errors(error)
    except MemoryError:
        response = serialize_errors(TruedagError("out of memory", hint="Lower n."))
    return json.dumps(response, allow_nan=False)
