"""Dataclasses as groups of options, which Typer has no notion of."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from typing import Any


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` an option for each field of each parameter that is a dataclass.

    Returns
    -------
    callable
        Takes the fields as keywords, and calls `command` with the dataclasses built from them.
    """
    groups: dict[str, tuple[Any, list[str]]] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(group_type := parameter.annotation) and isinstance(group_type, type):
            fields = inspect.signature(group_type).parameters
            groups[name] = group_type, [*fields]
            parameters += fields.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def run_command(**values: Any) -> None:
        for name, (group_type, field_names) in groups.items():
            values[name] = group_type(**{field: values.pop(field) for field in field_names})
        command(**values)

    vars(run_command)["__signature__"] = inspect.Signature(
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    )
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
