"""The live page as a user meets it."""

import re
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import truedag as td

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
expect.set_options(timeout=15_000)

COLLIDER = td.examples()["collider"]
POLLINATORS = ".node[data-name=pollinators]"
ESTIMATE = "tr.selected .estimate"


@pytest.fixture(scope="module")
def tab(browser, address):
    """With a list of whatever it logs, throws or asks of another address."""
    page, browser_errors = browser.new_page(), []
    page.on("console", lambda message: browser_errors.append(message.text))
    page.on("pageerror", lambda error: browser_errors.append(error.stack))
    page.on("request", lambda item: item.url.startswith(address) or browser_errors.append(item.url))
    page.on("dialog", lambda box: browser_errors.append(box.message) or box.dismiss())
    return page, browser_errors


@pytest.fixture
def page(tab, address):
    page, browser_errors = tab
    browser_errors.clear()
    page.set_viewport_size({"width": 1280, "height": 720})
    page.goto("about:blank")
    page.goto(address)
    wait_until_idle(page)
    yield page
    assert not browser_errors


def wait_until_idle(page):
    page.wait_for_selector("#results[aria-busy=false]", state="attached")


def read_estimate(page):
    wait_until_idle(page)
    return float(page.inner_text(ESTIMATE))


def test_a_click_turns_the_verdict_and_a_slider_moves_the_numbers(page):
    verdict, node = page.locator("#verdict-word"), page.locator(POLLINATORS)
    expect(verdict).to_have_text("sound")
    assert read_estimate(page) == pytest.approx(0.75, abs=0.01)
    location = node.bounding_box()

    node.click()
    expect(verdict).to_have_text("collider")
    expect(page.locator(".path")).to_have_text("temperature → pollinators ← vegetation")
    expect(page.locator('#graph [data-meaning="biasing path"]')).to_have_count(2)
    assert read_estimate(page) == pytest.approx((0.75 - 0.75**2) / (1 + 0.75**2), abs=0.01)

    page.get_by_role("slider", name="effect").fill("1.5")
    assert read_estimate(page) == pytest.approx((1.5 - 0.75**2) / (1 + 0.75**2), abs=0.01)
    assert node.bounding_box() == location
    truth, shape = (
        page.locator(f"tr.selected {part}").bounding_box() for part in (".truth", "path")
    )
    assert shape["x"] + shape["width"] < truth["x"]


def test_it_works_by_keyboard(page):
    for _ in range(12):  # past the buttons of the header and the toolbar
        page.keyboard.press("Tab")
    expect(page.locator(POLLINATORS)).to_be_focused()
    for key, word in (("Enter", "collider"), ("Space", "sound")):
        page.keyboard.press(key)
        expect(page.locator("#verdict-word")).to_have_text(word)
    wait_until_idle(page)
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#verdict b")).to_have_text("everything")
    for key in ("Tab", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#size")).to_contain_text("2,000 data sets of 120 rows")


def test_a_late_response_never_overwrites_a_newer_one(page):
    held = []
    page.route("**/api/analysis", lambda route: held.append((route, route.fetch())), times=1)
    slider = page.get_by_role("slider", name="effect")
    slider.fill("-1")
    deadline = time.monotonic() + 15
    while not held:
        assert time.monotonic() < deadline
        page.wait_for_timeout(10)
    slider.fill("2")
    assert read_estimate(page) == pytest.approx(2, abs=0.01)
    route, response = held[0]
    assert response.json()["panels"][0]["truth"] == -1
    # An aborted fetch cannot deliver its response, whenever that arrives.
    assert route.request.failure == "net::ERR_ABORTED"
    route.fulfill(response=response)
    assert read_estimate(page) == pytest.approx(2, abs=0.01)


def test_a_preview_is_labeled_and_remains_if_the_full_study_fails(page):
    def reject_full_studies(route):
        if "replicates" in route.request.post_data_json:
            route.continue_()
        else:
            route.fulfill(json={"errors": [{"message": "it is too slow", "line": None}]})

    page.route("**/api/analysis", reject_full_studies)
    page.fill("#text", COLLIDER + "\n")
    expect(page.locator("#size")).to_contain_text("2,000 were cancelled: it is too slow")
    page.unroute("**/api/analysis")
    expect(page.locator("#size")).to_contain_text("100 data sets")
    expect(page.locator("#verdict")).to_contain_text("first look")


def test_an_error_is_marked_on_its_line_until_it_is_fixed(page):
    page.click(POLLINATORS)
    page.fill("#text", COLLIDER.replace("0.75 * vegetation", "0.75 * vegtation"))
    expect(page.locator("#lines .invalid")).to_contain_text("pollinators = ")
    expect(page.locator("#errors")).to_contain_text("Did you mean vegetation?")
    page.fill("#text", COLLIDER.replace("0.75 * temperature", "2 * temperature"))
    expect(page.locator("#problem")).to_be_hidden()
    assert read_estimate(page) == pytest.approx((0.75 - 2 * 0.75) / (1 + 0.75**2), abs=0.02)


def test_hostile_labels_stay_text(page):
    x, y, z = (f"<img src=x onerror=alert({i})></text></svg>\"'&lt;" for i in range(3))
    markup = "<script>alert(4)</script><b id=made>"
    model = td.Model(
        title=markup,
        description=markup,
        params={"__proto__": 1, markup: 1},
        nodes={
            z: {"equation": "normal(0, 1)", "label": markup},
            x: f"`{z}` + normal(0, 1)",
            y: f"`__proto__` * `{x}` + `{markup}` * `{z}` + normal(0, 1)",
        },
        question={"exposure": x, "outcome": y},
        candidates={markup: f"`{y}` ~ `{x}`"},
    )
    page.fill("#text", model.to_toml())
    expect(page.locator("h1")).to_have_text(markup)
    expect(page.locator(".path")).to_have_text(f"{x} ← {z} → {y}")
    page.get_by_role("button", name=f"adjust for {markup}").click()
    page.get_by_role("slider", name="__proto__").fill("2")
    assert read_estimate(page) == pytest.approx(2, abs=0.02)
    page.fill("#text", markup + " = ")
    expect(page.locator("#problem")).to_contain_text(markup)
    assert page.locator("img, #made, body script").count() == 0


def test_the_gallery_opens_an_example_and_keeps_edits(page):
    page.fill("#text", "dag { z -> a -> b; z -> b }")
    expect(page.locator("#advice")).to_contain_text("no question")
    page.select_option("#exposure", "a")
    page.select_option("#outcome", "b")
    expect(page.locator(".path")).to_have_text("a ← z → b")

    page.get_by_role("button", name="Examples").click()
    expect(page.locator("#cards li")).to_have_count(len(td.examples()))
    page.get_by_role("link", name="Orchid seeds").click()
    expect(page.locator("#panels table")).to_have_count(3)
    expect(page.locator("#lesson")).to_contain_text("Seeds rise")
    page.go_back()
    expect(page.locator("#text")).to_have_value("dag { z -> a -> b; z -> b }")


def test_the_downloads_hold_the_settings(page):
    page.get_by_role("slider", name="effect").fill("0.25")
    saved = {}
    for name in ("spec", "data", "report"):
        with page.expect_download() as download:
            page.get_by_role("button", name=name, exact=True).click()
        saved[download.value.suggested_filename] = Path(download.value.path()).read_text("utf-8")
    assert td.loads(saved["collider.toml"]).params == {"effect": 0.25}
    assert len(saved["collider.csv"].splitlines()) == 101
    assert "raises vegetation by 0.250" in saved["collider.html"]


def test_a_narrow_screen_needs_no_sideways_scrolling(page):
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def find_node(page, name):
    return page.locator(f'.node[data-name="{name}"]')


def get_center(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def press_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def read_spec(page):
    wait_until_idle(page)
    return td.loads(page.input_value("#text")).spec


def test_a_graph_is_built_by_mouse_and_survives_a_reload(page):
    press_button(page, "New graph")
    for name in ("ice cream", "drowning", "heat"):
        press_button(page, "Add node")
        expect(page.locator("#node-name")).to_be_focused()
        page.keyboard.type(name)
        page.keyboard.press("Enter")
        expect(find_node(page, name)).to_be_visible()
    for count, (parent, child) in enumerate((("heat", "ice cream"), ("ice cream", "drowning")), 1):
        press_button(page, "Add arrow")
        find_node(page, parent).click()
        find_node(page, child).click()
        expect(page.locator("#edges .edge")).to_have_count(count)
    page.get_by_label("Coefficient").fill("2")
    page.keyboard.press("Enter")
    expect(page.locator("#edges")).to_contain_text("2")
    find_node(page, "heat").click()
    page.mouse.move(*get_center(find_node(page, "heat").locator(".handle")))
    page.mouse.down()
    page.mouse.move(*get_center(find_node(page, "drowning").locator(".face")), steps=4)
    page.mouse.up()
    expect(page.locator("#edges .edge")).to_have_count(3)
    for name, role in (("ice cream", "Exposure"), ("drowning", "Outcome")):
        find_node(page, name).click()
        press_button(page, role)
    expect(page.locator(".path")).to_have_text("ice cream ← heat → drowning")

    press_button(page, "Add arrow")
    find_node(page, "drowning").click()
    find_node(page, "heat").click()
    expect(page.locator("#notice")).to_contain_text("drowning -> heat")

    press_button(page, "Done")
    find_node(page, "heat").click()
    page.reload()
    expect(page.locator("#verdict-word")).to_have_text("sound")
    assert read_estimate(page) == pytest.approx(2, abs=0.01)


def test_a_role_can_be_marked_straight_after_typing_a_name(page):
    press_button(page, "New graph")
    for name, role in (("dose", "Exposure"), ("pain", "Outcome")):
        press_button(page, "Add node")
        expect(page.locator("#node-name")).to_be_focused()
        page.keyboard.type(name)
        page.get_by_role("button", name=role, exact=True).click(delay=200)
        expect(page.get_by_role("button", name=f"{name} {role.lower()}")).to_be_visible()
    expect(page.locator("#verdict code")).to_have_text("pain ~ dose")
    press_button(page, "Delete")
    expect(page.locator(".node")).to_have_count(1)
    expect(page.get_by_role("button", name="dose exposure")).to_be_visible()


def test_a_dragged_node_stays_where_it_is_dropped_until_undone(page):
    press_button(page, "Edit graph")
    node, other = (find_node(page, name).locator(".face") for name in ("vegetation", "temperature"))
    (x, y), other_center = get_center(node), get_center(other)
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x - 150, y + 10, steps=4)
    page.mouse.up()
    expect(page.locator("#text")).to_have_value(re.compile("pos = "))
    assert get_center(node) == pytest.approx((x - 150, y + 10), abs=8)
    assert get_center(other) == pytest.approx(other_center, abs=2)
    press_button(page, "Undo")
    expect(page.locator("#text")).to_have_value(COLLIDER)


def test_the_editor_works_by_keyboard(page):
    press_button(page, "Edit graph")
    page.get_by_role("button", name="arrow from vegetation to pollinators").press("Delete")
    expect(page.locator("#edges .edge")).to_have_count(2)
    find_node(page, "pollinators").press("a")
    find_node(page, "vegetation").press("Enter")
    expect(page.locator("#edges .edge")).to_have_count(3)
    find_node(page, "pollinators").press("ArrowDown")
    expect(page.locator("#text")).to_have_value(re.compile("pos = "))
    assert ("pollinators", "vegetation") in read_spec(page).dag.edges
    for _ in range(3):
        page.keyboard.press("Control+z")
    expect(page.locator("#text")).to_have_value(COLLIDER)


def test_the_editor_works_by_touch(browser, address):
    page = browser.new_page(viewport={"width": 390, "height": 800}, has_touch=True, is_mobile=True)
    page.goto(address)
    wait_until_idle(page)
    page.get_by_role("button", name="Edit graph").tap()
    x, y = get_center(find_node(page, "pollinators").locator(".face"))
    session = page.context.new_cdp_session(page)
    for phase, offset in (("touchStart", 0), ("touchMove", 25), ("touchMove", 60)):
        points = [{"x": x, "y": y + offset}]
        session.send("Input.dispatchTouchEvent", {"type": phase, "touchPoints": points})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    expect(page.locator("#text")).to_have_value(re.compile("pos = "))
    find_node(page, "vegetation").tap()
    page.get_by_role("combobox", name="Type").select_option("binary")
    expect(page.locator("#text")).to_have_value(re.compile(r"logistic\(effect \* temperature"))
    expect(page.locator("tr.selected .coverage")).to_be_visible()
    page.close()


def test_an_address_reproduces_the_state_in_another_browser(page, browser):
    page.fill("#text", COLLIDER.replace("0.75 * vegetation", "größe * vegetation").replace(
        "[params]", '[params]\n"größe" = 1'
    ))  # fmt: skip
    page.get_by_role("slider", name="größe").fill("2")
    page.click(POLLINATORS)
    expect(page.locator("#verdict-word")).to_have_text("collider")
    expected = read_estimate(page)
    other = browser.new_page()
    other.goto(page.url)
    assert read_estimate(other) == expected == pytest.approx((0.75 - 2 * 0.75) / 5, abs=0.01)
    other.close()


def test_back_returns_to_the_settings_and_an_example_can_be_restored(page):
    page.click(POLLINATORS)
    page.fill("#text", COLLIDER + "# edited\n")
    expect(page.locator("h1")).to_have_class("edited")
    press_button(page, "Restore")
    expect(page.locator("#text")).to_have_value(COLLIDER)
    expect(page.locator("#verdict-word")).to_have_text("sound")
    page.go_back()
    expect(page.locator("#text")).to_have_value(COLLIDER + "# edited\n")
    expect(page.locator("#verdict-word")).to_have_text("collider")


def test_a_draft_survives_a_restart_of_the_server(browser, start_server):
    page = browser.new_page()
    with start_server("collider") as (_, url):
        page.goto(url)
        wait_until_idle(page)
        page.fill("#text", "dag { a -> b }")
        expect(page.locator("h1")).to_have_text("untitled")
        with page.expect_download() as download:
            press_button(page, "Download this text")
        assert download.value.suggested_filename == "untitled.dagitty"
    with start_server("collider", "--port", urlsplit(url).port):
        page.goto("about:blank")
        page.goto(url)
        press_button(page, "Resume")
        expect(page.locator("#text")).to_have_value("dag { a -> b }")
    page.close()


@pytest.mark.parametrize("fragment", ["collider/%%%", "/bnVsbA", "/" + "A" * 700_001], ids=len)
def test_a_damaged_address_opens_the_lesson_with_a_message(page, address, fragment):
    page.goto(f"{address}#{fragment}")
    expect(page.locator("#notice.error")).to_be_visible()
    expect(page.locator("#verdict-word")).to_have_text("sound")


def solve_exercise(page):
    press_button(page, "Practice")
    expect(page.locator("h1")).to_contain_text("Practice")
    for name in td.loads(page.input_value("#text")).adjust().sets[0]:
        find_node(page, name).click()
    wait_until_idle(page)
    expect(page.locator("#verdict")).to_be_hidden()
    expect(page.locator('#edges [data-meaning="biasing path"]')).to_have_count(0)
    press_button(page, "Check my answer")
    expect(page.locator("#verdict-word")).to_have_text("sound")
    expect(page.locator("#verdict")).to_contain_text("bias")


def test_practice_hides_the_verdict_until_the_student_commits(page):
    solve_exercise(page)


def test_an_exported_lesson_works_offline(browser, exported_lesson):
    page, browser_errors = browser.new_page(offline=True), []
    page.on("console", lambda message: browser_errors.append(message.text))
    page.on("pageerror", lambda error: browser_errors.append(error.stack))
    page.goto(exported_lesson.as_uri())
    expect(page.locator("h1")).to_contain_text("</script><img src=x onerror=alert(1)>")
    assert read_estimate(page) == pytest.approx(0.75, abs=0.02)
    page.click(POLLINATORS)
    page.get_by_role("slider", name="effect").fill("0")
    assert page.get_by_label("effect, typed").input_value() == "0"
    page.reload()
    expect(page.locator('#edges [data-meaning="biasing path"]')).to_have_count(2)
    assert read_estimate(page) == pytest.approx(-(0.75**2) / (1 + 0.75**2), abs=0.02)
    assert page.locator("img, #made").count() == 0
    solve_exercise(page)
    assert not browser_errors
    page.close()
