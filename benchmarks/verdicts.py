"""How often a verdict is wrong, on the random models of the tests and by their slow oracle."""

import math
import sys
from collections import defaultdict
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from helpers.reference_simulator import RandomModel

LINEAR, MIXED = 1000, 100


def check_linear_model(seed):
    """Here the oracle knows each candidate's bias exactly."""
    oracle = RandomModel(seed, linear=True)
    result = oracle.build_model().analyze()
    for formula, terms in oracle.sets.items():
        candidate, (limit, truth) = result[formula], oracle.compute_limit(terms)
        if oracle.is_valid(terms):
            yield "linear: a sound candidate gets any fault", candidate.faulty
            continue
        yield "linear: an invalid set gets no fault", not candidate.faulty
        if abs(limit - truth) > 0.2 * candidate.empirical_se:
            yield "linear: a bias over 0.2 sd is not called biased", not candidate.biased
        elif abs(limit - truth) < 1e-9:
            yield "linear: an invalid set with no bias is called biased", candidate.biased


def check_mixed_model(seed):
    """Here the bias is that of a second study, on another seed, from the oracle's truth."""
    oracle = RandomModel(seed)
    model = oracle.build_model(n=100)
    result, second = model.analyze(), model.analyze(seed=10**6 + seed, replicates=4000)
    truth, error = oracle.simulate_truth(n=100, size=20_000 if oracle.lagged else 400_000)
    apart = abs(result.truth.value - truth) > 4 * math.hypot(error, result.truth.mcse) + 1e-9
    yield "mixed: the truth is over 4 standard errors from the oracle's", apart
    for formula, terms in oracle.sets.items():
        candidate, again = result[formula], second[formula]
        if oracle.is_valid(terms):
            yield "mixed: a valid set is called invalid", not candidate.valid
        else:
            yield "mixed: an invalid set is called valid", candidate.valid
        if again.estimate is None:
            continue
        bias, tolerance = abs(again.estimate - truth), 2 * error
        if bias - tolerance > 0.2 * again.spread:
            yield "mixed: a bias over 0.2 sd is called sound", candidate.verdict == "sound"
        elif bias + tolerance < 0.04 * again.spread:
            yield "mixed: a bias under 0.04 sd is called biased", candidate.biased


def run():
    outcomes = defaultdict(list)
    for check, count in ((check_linear_model, LINEAR), (check_mixed_model, MIXED)):
        for seed in range(count):
            for error_type, occurred in check(seed):
                outcomes[error_type].append(bool(occurred))
    return [
        {"mistake": error_type, "times": f"{sum(occurred):,}", "chances": f"{len(occurred):,}"}
        for error_type, occurred in sorted(outcomes.items())
    ]
