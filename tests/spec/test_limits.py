"""Input past a limit is refused quickly, under a cap on memory and processor time."""

import os
import subprocess
import sys

import pytest

SCRIPT = r"""
import resource
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
import truedag as td

def build_text(x="normal()", head="", tail=""):
    question = '[question]\nexposure = "x"\noutcome = "y"'
    return f'{head}\n[nodes]\nx = "{x}"\ny = "x + normal()"\n{tail}\n{question}'

def build_candidate_text(terms, tail=""):
    return build_text(tail=f'{tail}\n[candidates]\nc = "y ~ {terms}"')

many = [f"v{i}" for i in range(6000)]
forty = "\n".join(f'{name} = "normal()"' for name in many[:40])
HUGE = {
    "rows": build_text(head="n = 10_000_000_000"),
    "cells": build_text(head="n = 40_000_000", tail=forty),
    "replicates": build_text(head="replicates = 1e12"),
    "study": build_text(head="n = 10_000_000\nreplicates = 1_000_000"),
    "digits": build_text(head="n = " + "9" * 100_000),
    "nodes": build_text(tail="\n".join(f'{name} = "1"' for name in many)),
    "file": build_text(head="#" * 6_000_000),
    "equation": build_text("1+" * 100_000 + "1"),
    "brackets": build_text("(" * 10_000 + "1" + ")" * 10_000),
    "lists": build_text(head="title = " + "[" * 100_000),
    "dotted keys": build_text(head="a" + ".a" * 100_000 + " = 1"),
    "power": build_text("9^9^9^9"),
    "lag": build_text("lag(y, 1e9)"),
    "mean": build_text("poisson(1e300)"),
    "interactions": build_candidate_text("x * " + " * ".join(many[:40]), forty),
    "polynomial": build_candidate_text("poly(x, 1e9)"),
    "smooth": build_candidate_text("s(x, k=1e9)"),
    "levels": build_candidate_text("C(x)").replace("[nodes]", "n = 200_000\n[nodes]"),
    "dagitty groups": "dag {" + "{" * 100_000,
    "dagitty edges": "dag { {%s} -> {%s} }" % (" ".join(many), " w".join(["", *many])),
}
for name, text in HUGE.items():
    print(name, end=": ", flush=True)
    try:
        td.loads(text).analyze(workers=1)
    except td.TruedagError as error:
        assert len(str(error)) < 2000
        print("refused")
    else:
        raise SystemExit("accepted")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
def test_oversized_input_is_rejected():
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, env=environment
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.count("refused") == 20
