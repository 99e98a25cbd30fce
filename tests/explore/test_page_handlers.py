"""What the server computes for the page, without the server."""

import io
import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import truedag as td
from truedag.explore.handlers import handle_request
from truedag.explore.requests import PRACTICE_SIZES, Request

EXAMPLES = td.examples()
COLLIDER = EXAMPLES["collider"]
QUESTION = '[question]\nexposure = "x"\noutcome = "y"\n'
BARE = "dag { x [exposure] y [outcome] x -> m -> y; x <- a -> y; x <- b -> y; a -> c <- d -> y }"


def call_handler(job, text, **state):
    return json.loads(handle_request(job, Request(text=text, **state), lambda fraction: None))


def analyze_user_candidate(text, **state):
    """The user's own candidate, and its row of the chart."""
    analysis = call_handler("analysis", text, **{"replicates": 400, **state})
    return analysis["candidates"][0], analysis["panels"][0]["rows"][0]


def get_biasing_edges(candidate):
    names = [node["name"] for node in candidate["diagram"]["nodes"]]
    return {
        (names[arrow["tail"]], names[arrow["head"]])
        for arrow in candidate["diagram"]["arrows"]
        if arrow["style"]["legend_label"] == "biasing path"
    }


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_example_shows_each_of_its_candidates(name):
    text = EXAMPLES[name]
    outline, analysis = call_handler("outline", text), call_handler("analysis", text, replicates=4)
    assert outline["runs"]
    assert [slider["name"] for slider in outline["sliders"]] == [
        name for name in td.loads(text).params if name not in td.loads(text).spec.solved_params
    ]
    assert all(item["low"] <= item["value"] <= item["high"] for item in outline["sliders"])
    charted = {row["key"] for panel in analysis["panels"] for row in panel["rows"]}
    assert charted - {"", "suggested"} == set(td.loads(text).spec.candidates)


def test_adjusting_for_the_collider_gives_the_limit_from_algebra():
    candidate, row = analyze_user_candidate(COLLIDER, adjust=["pollinators"])
    assert candidate["verdict"] == "collider"
    assert candidate["paths"] == ["temperature → pollinators ← vegetation"]
    assert get_biasing_edges(candidate) == {
        ("temperature", "pollinators"),
        ("vegetation", "pollinators"),
    }
    assert float(row["estimate"]) == pytest.approx((0.75 - 0.75**2) / (1 + 0.75**2), abs=0.03)
    histogram = row["histogram"]
    assert 395 <= sum(histogram["counts"]) <= 400
    assert histogram["low"] < 0.12 < histogram["high"] < 0.75


@settings(max_examples=20)
@given(st.sets(st.sampled_from("abcdm")))
def test_clicks_agree_with_the_graph_and_move_nothing(clicked):
    analysis = call_handler("analysis", BARE, adjust=sorted(clicked), replicates=4, n=30)
    plain = call_handler("analysis", BARE, replicates=4, n=30)
    valid = {"a", "b"} <= clicked and "m" not in clicked
    assert bool(analysis["candidates"][0]["paths"]) != valid
    assert set(analysis["candidates"][0]["adjusted"]) == clicked
    assert analysis["layout"] == plain["layout"]
    assert [c["key"] for c in analysis["candidates"]] == [c["key"] for c in plain["candidates"]]


def test_every_open_back_door_is_marked():
    assert get_biasing_edges(analyze_user_candidate(BARE)[0]) == {
        ("a", "x"),
        ("a", "y"),
        ("b", "x"),
        ("b", "y"),
    }


def test_a_slider_does_not_move_the_graph():
    first, *others = (
        call_handler("analysis", COLLIDER, params={"effect": effect}, replicates=2)["layout"]
        for effect in (0.75, 0, -1.235)
    )
    assert others == [first, first]


def test_a_lag_can_be_adjusted_for():
    text = """[nodes]
        x = "0.5 * lag(y, 1, 0) + normal(0, 1)"
        y = "0.4 * x + 0.3 * lag(y, 1, 0) + normal(0, 1)"\n"""
    assert analyze_user_candidate(text + QUESTION)[0]["verdict"] == "confounding"
    assert analyze_user_candidate(text + QUESTION, adjust=["lag(y)"])[0]["verdict"] == "sound"


def test_a_group_can_be_adjusted_for():
    text = """groups = { school = { size = 10 } }\n[nodes]
        u = { equation = "normal(0, 1)", per = "school", latent = true }
        x = "u + normal(0, 1)"
        y = "x + u + normal(0, 1)"\n"""
    assert analyze_user_candidate(text + QUESTION)[0]["verdict"].startswith("confounding")
    assert analyze_user_candidate(text + QUESTION, adjust=["C(school)"])[0]["verdict"] == "sound"


def test_a_latent_node_makes_an_oracle():
    assert (
        analyze_user_candidate(EXAMPLES["front_door"], adjust=["gene"])[0]["verdict"]
        == "sound (oracle)"
    )


def test_the_question_can_be_changed_or_first_asked():
    direct, row = analyze_user_candidate(EXAMPLES["mediator"], adjust=["fitness"], effect="direct")
    assert (direct["verdict"], float(row["estimate"])) == ("sound", pytest.approx(0.3, abs=0.02))
    assert not call_handler("outline", "dag { b <- a -> c; b -> c }")["runs"]
    candidate, _ = analyze_user_candidate("dag { b <- a -> c; b -> c }", exposure="b", outcome="c")
    assert candidate["paths"] == ["b ← a → c"]


def test_another_exposure_gets_candidates_of_its_own():
    analysis = call_handler("analysis", EXAMPLES["instrument"], exposure="lottery", replicates=20)
    assert [c["key"] for c in analysis["candidates"]] == ["", "none", "everything"]
    assert analysis["panels"][0]["truth"] == 0.5


def test_only_the_graphs_own_terms_can_be_adjusted_for():
    candidate, _ = analyze_user_candidate(
        COLLIDER, adjust=["vegetation", "gone", "poly(temperature, 9)"]
    )
    assert candidate["call"] == "vegetation ~ temperature"


def test_a_candidate_of_the_same_name_is_kept():
    text = COLLIDER.partition("simple =")[0] + '"your model" = "vegetation ~ 1"'
    calls = [c["call"] for c in call_handler("analysis", text, replicates=20)["candidates"]]
    assert calls == ["vegetation ~ temperature", "vegetation ~ 1"]


def test_sliders_keep_to_what_the_model_accepts():
    text = """params = { sd = 2, share = 0.75, trials = 3, memory = 0.7, slopes = [1, -40] }
        [nodes]
        x = "normal(0, sd) + bernoulli(share) + binomial(trials, 0.5) + ar1(memory)"
        y = "slopes[0] * x + normal(slopes[1], 1)"
    """
    sd, share, trials, memory, *slopes = call_handler("outline", text)["sliders"]
    assert sd["low"] == 0
    assert (share["low"], share["high"]) == (0, 1)
    assert trials["step"] == 1
    assert -1 < memory["low"] < 0 < 0.7 < memory["high"] < 1
    assert [(item["index"], item["low"] < 0 < item["high"]) for item in slopes] == [
        (0, True),
        (1, True),
    ]


def test_each_error_has_its_line():
    result = call_handler("outline", '[nodes]\nx = "normal(0, 1"\n\ny = "z"')["errors"]
    assert [error["line"] for error in result] == [2, 4]
    assert call_handler("outline", "n = 5\ntitle = oops")["errors"][0]["line"] == 2
    assert call_handler("outline", "dag {\n a -> b\n b -> }")["errors"][0]["line"] == 3


def test_the_downloads_repeat_what_the_page_shows():
    state = {"n": 40, "params": {"effect": 0.2}, "adjust": ["age"], "seed": 7}
    text = EXAMPLES["table_2"].replace("seed = 1", "replicates = 50")
    model = td.loads(call_handler("spec", text, **state)["file"])
    result = model.analyze()
    assert (result.record.n, result.seed, result.truth.value) == (40, 7, 0.2)
    assert (
        analyze_user_candidate(text, **state)[1]["estimate"]
        == f"{result['your model'].estimate:.3f}"
    )
    data = pd.read_csv(io.StringIO(call_handler("data", text, **state)["file"]))
    pd.testing.assert_frame_equal(data, model.sample())


@pytest.mark.parametrize(
    ("text", "state", "expected_message"),
    [
        (COLLIDER, {"n": 100_001}, "from 1 to 100,000"),
        ("dag { " + " -> ".join(f"v{i}" for i in range(101)) + " }", {}, "101 nodes"),
        (COLLIDER + "".join(f'c{i} = "vegetation ~ 1"\n' for i in range(19)), {}, "21 candidates"),
    ],
    ids=["rows", "nodes", "candidates"],
)
def test_too_large_a_job_is_refused(text, state, expected_message):
    assert expected_message in call_handler("analysis", text, **state)["errors"][0]["message"]


def test_a_large_study_is_cut_down_and_says_so():
    text = COLLIDER.replace("n = 100", "n = 5000000\nreplicates = 9000")
    assert call_handler("outline", text)["notes"] == [
        "The page takes at most 100,000 of the spec's 5,000,000 rows."
    ]
    analysis = call_handler("analysis", text, replicates=2)
    assert (analysis["n"], analysis["planned"], analysis["requested"]) == (100_000, 333, 9000)
    assert call_handler("analysis", text, n=10, replicates=10**9)["replicates"] == 2000


def test_the_text_of_a_spec_is_never_taken_for_a_path(tmp_path):
    path = tmp_path / "private.toml"
    path.write_text(COLLIDER)
    for text in (str(path), "collider"):
        assert "pollinators" not in json.dumps(call_handler("outline", text))


@pytest.mark.parametrize(
    ("text", "state"),
    [
        (COLLIDER + "# a comment\n", {"adjust": ["pollinators"], "params": {"effect": 0.2}}),
        (EXAMPLES["table_2"], {"adjust": ["age"], "n": 40}),
        (EXAMPLES["mediator"], {"adjust": ["fitness"], "effect": "direct"}),
        (EXAMPLES["instrument"], {"adjust": ["training"], "exposure": "lottery"}),
        (BARE, {"adjust": ["a", "c"]}),
    ],
    ids=["listed", "new", "direct", "exposure", "dagitty"],
)
def test_a_downloaded_spec_reopens_as_it_was(text, state):
    saved = call_handler("spec", text, **state)["file"]
    adjusted = call_handler("outline", saved)["adjusted"]
    assert adjusted == state["adjust"]
    before = call_handler("analysis", text, replicates=20, **state)
    after = call_handler("analysis", saved, replicates=20, adjust=adjusted)
    assert after["panels"] == before["panels"]
    assert call_handler("spec", saved, adjust=adjusted)["file"] == saved
    assert saved.count("# a comment") == text.count("# a comment")


@pytest.mark.parametrize(("name", "row_count"), [("instrument", 2), ("front_door", 2)])
def test_a_candidate_that_cannot_answer_the_question_is_refused_alone(name, row_count):
    analysis = call_handler("analysis", EXAMPLES[name], effect="direct", replicates=4)
    assert len(analysis["refusals"]) == 1
    assert len(analysis["candidates"]) >= row_count


def test_an_unquoted_name_with_a_space_is_refused():
    (error,) = call_handler("outline", "heat -> swimming\nice cream -> drowning")["errors"]
    assert error["line"] == 2
    assert call_handler("outline", '"ice cream" -> drowning')["nodes"] == ["ice cream", "drowning"]


def test_a_variable_used_for_weights_is_not_drawn_as_adjusted():
    analysis = call_handler("analysis", EXAMPLES["treatment_feedback"], replicates=4)
    labels = {
        candidate["key"]: node["style"]["legend_label"]
        for candidate in analysis["candidates"]
        for node in candidate["diagram"]["nodes"]
        if node["name"] == "marker"
    }
    assert (labels["adjusted"], labels["weighted"]) == ("adjusted", "used for weights")


@pytest.mark.parametrize("size", PRACTICE_SIZES)
def test_an_exercise_has_a_solution_that_is_not_everything(size):
    for seed in range(5):
        model = td.loads(call_handler("practice", "", size=size, seed=seed)["text"])
        assert len(model.spec.nodes) == size
        adjustment = model.adjust(sorted({*model.spec.observed} - {"x", "y"}))
        assert adjustment.sets
        assert not adjustment.checked.valid


def test_informative_censoring_is_drawn_as_a_node():
    candidate, _ = analyze_user_candidate(EXAMPLES["informative_censoring"], replicates=4)
    assert ("severity", "censoring of death") in get_biasing_edges(candidate)


def test_a_tested_repair_is_a_row_of_the_full_study():
    text = COLLIDER.replace('simple = "vegetation ~ temperature"', "")
    analysis = call_handler("analysis", "replicates = 400\n" + text, adjust=["pollinators"])
    suggested = analysis["candidates"][-1]
    assert (suggested["call"], suggested["status"]) == ("vegetation ~ temperature", "sound")
    assert analysis["panels"][0]["rows"][-1]["key"] == suggested["key"] == "suggested"
