"""Adjustment sets against R's dagitty, and graphs whose sets or paths are too many to list."""

from itertools import combinations, islice
from pathlib import Path

from harness import Result, run_r_code, time_best_call

from truedag.api.graph import Graph
from truedag.graph.dag import Dag

BIG = Path(__file__).resolve().parents[1] / "tests/graph/data/dag_1000.txt"

DAGITTY = f"""
suppressMessages(library(dagitty))
text <- paste(readLines("{BIG.as_posix()}"), collapse = "\\n")
work <- function() {{
  g <- dagitty(text)
  canonical <- adjustmentSets(g, type = "canonical")[[1]]
  stopifnot(isAdjustmentSet(g, canonical))
  adjustmentSets(g, max.results = 10)
}}
cat(min(replicate(4, system.time(work())[["elapsed"]])))
"""


def run():
    text = BIG.read_text()

    def sets():
        graph = Graph.parse(text)
        assert graph.check(adjust=graph.canonical_set()).valid
        list(islice(graph.adjustment_sets(), 10))

    ladder = Graph.parse("x -> y " + " ".join(f"x <- a{i} -> b{i} -> y" for i in range(30)))
    names = [f"v{i}" for i in range(60)]
    complete = Graph(Dag(names, combinations(names, 2)))
    big = Graph.parse(text)
    alone = {
        "graph with 2^30 minimal sets: adjust": lambda: ladder.adjust("x", "y", check=["a0"]),
        "complete graph of 60 nodes: adjust": lambda: complete.adjust("v20", "v40", names[45:]),
        "graph of 1,000 nodes: draw as SVG": big.draw,
    }
    return [
        Result(
            "graph of 1,000 nodes: sets",
            "R dagitty",
            time_best_call(sets),
            run_r_code(DAGITTY),
            goal=10,
        ),
        *(Result(workload, "", time_best_call(call, 2), None) for workload, call in alone.items()),
    ]
