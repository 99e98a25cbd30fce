"""The manual's reference tables, from the definitions that the program itself runs on."""

import json

from truedag.language.functions import FUNCTIONS, format_signature
from truedag.spec import schema
from truedag.spec.equations import RANDOM_SOURCES


def _tabulate_keys(table):
    yield "key", "default", "meaning"
    for name, field in table.model_fields.items():
        default = "required" if field.is_required() else ""
        if not default and field.default not in (None, {}, ""):
            default = f"`{json.dumps(field.default)}`"
        yield f"`{name}`", default, field.description


def tabulate_document():
    return _tabulate_keys(schema.Document)


def tabulate_node():
    return _tabulate_keys(schema.NodeTable)


def tabulate_group():
    return _tabulate_keys(schema.GroupTable)


def tabulate_question():
    return _tabulate_keys(schema.QuestionTable)


def tabulate_candidate():
    return _tabulate_keys(schema.CandidateTable)


def tabulate_distributions():
    yield "call", "draws", "default family"
    for name, source in RANDOM_SOURCES.items():
        yield f"`{format_signature(name, source.signature)}`", source.summary, source.family


def tabulate_functions():
    yield "call", "gives"
    for name, function in FUNCTIONS.items():
        call = format_signature(name, function.signature or dict.fromkeys(["a", "b", "…"]))
        yield f"`{call}`", function.summary
