"""Run the benchmarks, or those named, and print their tables as Markdown.

python benchmarks/run.py
python benchmarks/run.py studies sampling
"""

import sys
from importlib import import_module

TIMED = (
    "compiled_engine",
    "studies",
    "sampling",
    "graphs",
    "methods",
    "designs",
    "survival",
    "mixed_models",
    "real_data",
    "page",
)
COUNTED = ("memory", "verdicts", "advice")  # these give their own rows


def format_duration(seconds):
    if seconds is None:
        return ""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def format_ratio(theirs, ours):
    if theirs is None or ours is None:
        return ""
    return f"{theirs / ours:,.0f}x" if theirs / ours >= 10 else f"{theirs / ours:.2g}x"


def format_goal(result):
    if result.goal is None:
        return ""
    if result.theirs is None:
        return f"{result.goal:g}x, peer not installed"
    return f"{result.goal:g}x, {'met' if result.theirs / result.ours >= result.goal else 'MISSED'}"


def build_table(results):
    rows = [
        {
            "workload": result.workload,
            "truedag": format_duration(result.ours)
            + f" a {result.unit}" * (result.unit == "replicate"),
            "peer": result.peer,
            "its time": format_duration(result.theirs),
            "ratio": format_ratio(result.theirs, result.ours),
            "on one thread": format_ratio(result.theirs, result.one_thread),
            "goal": format_goal(result),
        }
        for result in results
    ]
    return [{key: row[key] for key in row if any(other[key] for other in rows)} for row in rows]


def main(names):
    if unknown := set(names) - {*TIMED, *COUNTED}:
        sys.exit(f"There is no benchmark {min(unknown)}. Choose from {', '.join(TIMED + COUNTED)}.")
    for name in names or TIMED + COUNTED:
        results = import_module(name).run()
        rows = build_table(results) if name in TIMED else results
        print(f"\n### {name.replace('_', ' ').capitalize()}\n")
        lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)] if rows else []
        print("\n".join(f"| {' | '.join(line)} |" for line in lines), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
