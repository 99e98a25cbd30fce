"""Hints for common syntax errors: R and Python idioms, and text from a word processor."""

import re
from collections.abc import Collection, Mapping

from truedag.errors import find_closest_name, suggest_closest_name
from truedag.language.functions import Signature, format_signature

# For a line that is not TOML. The first pattern that is found gives the hint.
_TOML_HINTS = {
    r"[“”‘’]": 'Write straight quotes: ".',
    r"^\s*```": "Remove this line, which is Markdown.",
    r"^\s*[^\W\d][\w.]*\s*\Z": "Write name = value. In Python, td.load opens a file by its name.",
    r'^\s*\{\s*"': "This looks like JSON. A saved result opens with td.load_result.",
    r"^[^=]*\Z(?<=:)": "This looks like YAML. A TOML table opens with its name in brackets.",
    r"=\s*-?\d+,\d+\s*(#.*)?$": "Write numbers with a decimal point and no commas.",
    r"[=\[,]\s*-?\.\d[^\"']*$": "Write a digit before the point: 0.5.",
    r"=\s*(TRUE|FALSE|True|False|T|F)\s*([,}#]|$)": "Write true or false, in lower case.",
    r"=\s*c\(": "Write a list in square brackets: [1, 2].",
    r"=\s*[-\d][\d.\s]*[-+*/^%][\d.\s]*$": "TOML does no arithmetic: write the number itself.",
    r'^[^="]*=\s*[^\s"\'\[{]': 'Put text, and every equation or formula, in "quotes".',
    r"=\s*\{[^}]*$": "Close this { table } with }.",
    r"=\s*\".*\\": "Put text that holds a backslash in 'single quotes'.",
    r'=\s*"[^"]*[(\[=]\s*"[^"]*"': "Put an equation that holds \"quotes\" in 'single quotes'.",
    r'^[^"]*"[^"]*$': 'Close the quote on this line, or use """ for several lines.',
}
_DEFAULT_TOML_HINT = 'Write name = "equation". Quote a name that is more than a-z, digits, _ and -.'

_FUNCTION_ALIASES = {
    "N": "normal", "rnorm": "normal", "gaussian": "normal", "runif": "uniform", "rpois": "poisson",
    "rbinom": "binomial", "rexp": "exponential", "rgamma": "gamma", "rbeta": "beta",
    "rlnorm": "lognormal", "rnbinom": "negbin", "rt": "student_t", "sample": "categorical",
    "choice": "categorical", "plogis": "logistic", "expit": "logistic", "sigmoid": "logistic",
    "invlogit": "logistic", "qlogis": "logit", "qnorm": "probit", "scale": "standardize",
    "randomise": "randomize", "ln": "log", "where": "ifelse",
}  # fmt: skip
_UNSUPPORTED_FUNCTION_HINTS = {
    "c": "Write a list in square brackets: [1, 2].",
    **dict.fromkeys(["mean", "sd", "std"], "Use center(x), standardize(x) or group_mean()."),
}
_NAME_HINTS = {
    **dict.fromkeys(["TRUE", "True", "true", "FALSE", "False", "false"], "Write 1 or 0."),
    **dict.fromkeys(["NA", "None", "nan"], "For missing values, give the node the key missing."),
    **dict.fromkeys(["error", "noise", "eps", "epsilon", "ε"], "For noise, write normal(0, 1)."),
    "e": "For noise, write normal(0, 1); for a power of e, exp(x).",
    "n": "An equation describes one row, and needs no count of rows.",
    "in": 'Compare with each value in turn: x == "a" or x == "b".',
}


def suggest_toml_fix(line: str, column: int, decoder_message: str) -> str:
    """Return a hint for a `line` that tomllib rejected at the zero-based `column`."""
    if decoder_message.startswith(("Cannot overwrite", "Cannot declare")):
        if "." in line.partition("=")[0]:
            return 'Quote a name with a dot, as in "a.b", and give each name once.'
        return "This name is given twice; keep one."
    if (character := line[column : column + 1]).strip(" \t") and not character.isprintable():
        return f"There is an invisible character here, U+{ord(character):04X}. Delete it."
    return next(
        (text for pattern, text in _TOML_HINTS.items() if re.search(pattern, line[:500])),
        _DEFAULT_TOML_HINT,
    )


def suggest_name_fix(name: str, known_names: Collection[str], functions: Collection[str]) -> str:
    """Return a hint for a variable `name` that is not among `known_names`."""
    if re.search("[²³]$", name):
        return "Write a power with ^, as in x^2."
    suggestion = suggest_closest_name(name, known_names)
    if name not in _NAME_HINTS and find_closest_name(name, known_names):
        return suggestion
    if name in functions:
        return f"To call it, give its arguments in brackets: {name}(…)."
    return f"{_NAME_HINTS.get(name, '')} {suggestion}".strip()


def suggest_function_fix(
    name: str,
    known_names: Collection[str],
    functions: Collection[str],
    signatures: Mapping[str, Signature],
) -> str:
    """Return a hint for an unknown function `name`; `signatures` are the distributions'."""
    if name in known_names:
        return f"To multiply, write {name} * (…)."
    if name in _UNSUPPORTED_FUNCTION_HINTS:
        return _UNSUPPORTED_FUNCTION_HINTS[name]
    last = name.rpartition(".")[2]  # np.random.normal
    suggestion = _FUNCTION_ALIASES.get(last, last)
    if suggestion in signatures:  # renaming rnorm(100) alone would give a mean of 100
        signature = format_signature(suggestion, signatures[suggestion])
        return f"Did you mean {suggestion}? Write {signature}, with no count of rows."
    return suggest_closest_name(suggestion, functions)
