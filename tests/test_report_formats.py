"""Each format, from made-up reports; the page in a real browser, where there is one."""

import csv
import html.parser
import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsify import SparsifyError
from sparsify.reporting import breakdown, masks
from sparsify.reporting.data import (
    Advice,
    GroupTrial,
    LayerReport,
    Member,
    ModelTime,
    PythonPartReport,
    StepReport,
    Trial,
    in_shares,
)
from sparsify.reporting.report import FORMATS, Report

SUFFIXES = (".html", ".json", ".csv", ".md", ".txt")
MARKUP = '</style></iframe><img src=x onerror="window.hit=1">{{7*7}}[b]&amp;'
HOSTILE = f"={MARKUP}\x1b[2J\u202e\n\ud800"
SPELT_OUT = f"={MARKUP}\\x1b[2J\\u202e\\n\\ud800"


def left_half():
    weight = torch.ones(64, 128)
    weight[:, 64:] = 0
    return weight


def entry(batch_size, name="stem", **changes):
    trials = (
        Trial("dense", 40.0 * batch_size, None, "library"),
        Trial("csr", 10.0 * batch_size, None, "rows"),
        Trial("tiled", None, "tiled needs a CUDA GPU, got cpu"),
    )
    shapes = ((batch_size, 128), (64, 128))
    choice = ("csr", "rows", 10.0 * batch_size, 4.0, "csr wins, at 4.00x", None)
    fused = (("norm",), ("batch_norm",), 0, 0, False)
    layer = LayerReport(name, 0, batch_size, "linear", *shapes, 0.5, *fused, *choice, trials)
    return replace(layer, **{"mask_picture": masks.thumbnail(left_half()), **changes})


def made_up():
    new = {"floor_microseconds": 7.3, "floor_limit": "memory", "floor_share": 0.73, "tiles": 1234}
    new |= {"empty_tile_share": 0.19, "waves": 9.35, "fusion": "pair runs it with head"}
    layers = [entry(1, **new), entry(1, "head", mask_picture=""), entry(8)]
    layers[2] = layers[2].with_fusion([GroupTrial("loses", "a", (Member(True, None),), 2, 1)], ())
    times = [ModelTime(1, 300, 100), ModelTime(8, 900, 600)]
    steps = [
        StepReport(1, "layer", 21.5, "stem", 0, ("stem", "head"), ("linear",), 0, 7.3),
        *(StepReport(1, "operation", 1.5, f"block{i}", 0, (), ("cat",)) for i in range(30)),
        StepReport(1, "overhead", 33.5),
    ]
    advice = [Advice(1, "dtype", 60.0, layers=2), Advice(1, "prune", 20.0, "2:4", 0.5, 1)]
    return Report("A chip", "2.11", layers, times, [], in_shares(steps), advice)


def hostile():
    words = dict.fromkeys(("operation", "kernel", "config", "reason", "faster_pattern"), HOSTILE)
    words |= dict.fromkeys(("floor_limit", "fusion", "mask_picture"), HOSTILE)
    trials = (Trial(HOSTILE, 1.0, None, HOSTILE), Trial("x", None, HOSTILE))
    lists = {"fused_with": (HOSTILE,), "fused_operations": (HOSTILE,), "trials": trials}
    layers = [entry(size, HOSTILE, **words, **lists) for size in (1, 2)]
    times = [ModelTime(1, 2, 1), ModelTime(2, None, None, HOSTILE)]
    steps = [StepReport(1, "operation", 1.0, HOSTILE, 0, (HOSTILE,) * 2, (HOSTILE,), 1.0)]
    advice = [Advice(1, "trace", 0.5, part=HOSTILE), Advice(1, "prune", 0.4, HOSTILE)]
    parts = [PythonPartReport(HOSTILE, HOSTILE)]
    return Report(HOSTILE, HOSTILE, layers, times, parts, steps, advice)


def written(report, path):
    report.save(path)
    return path.read_text("utf-8")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_floors_tiles_and_fusion_show_where_they_are_known(suffix, tmp_path):
    text = written(made_up(), tmp_path / f"r{suffix}")
    is_data = suffix in (".json", ".csv")
    figures = ["0.73", "1234", "0.19"] if is_data else ["73%", "1,234", "19%"]
    for part in ("7.3", "memory", "9.35", "pair runs it with head", *figures):
        assert part in text
    plain = replace(made_up(), layers=[entry(1)], steps=[])
    assert is_data or "floor" not in written(plain, tmp_path / f"r{suffix}").lower()


@pytest.mark.parametrize("suffix", [".txt", ".md", ".html"])
def test_it_opens_with_the_next_step_and_then_says_where_the_time_goes(suffix, tmp_path):
    text = " ".join(written(made_up(), tmp_path / f"r{suffix}").split()).split("</style>")[-1]
    in_order = [
        "Next step: compile with dtype=torch.float16",
        "60 us, 60% of the time, for 2.50x the speed",
        "sparsify.prune(model, 0.5, pattern=",
        *("3.00", "30 steps", "45.0%", "33.5%", "21.5%"),
        *("stem and 1 more layer", "block0", " others"),
    ]
    places = [text.index(part) for part in in_order]
    assert places == sorted(places)


def test_both_tables_of_shares_add_up_and_so_do_the_csvs(tmp_path):
    for rows in (breakdown.totals(made_up().steps), breakdown.slowest(made_up().steps, 5)):
        assert sum(row.microseconds for row in rows) == 100
        assert sum(row.share for row in rows) == pytest.approx(1)
    steps = list(csv.DictReader(io.StringIO(written(made_up(), tmp_path / "r.steps.csv"))))
    assert (len(steps), sum(float(step["microseconds"]) for step in steps)) == (32, 100)
    row = next(csv.DictReader(io.StringIO(written(made_up(), tmp_path / "r.csv"))))
    kinds = ("layer", "operation", "python", "overhead")
    assert [float(row[f"model_{kind}_microseconds"]) for kind in kinds] == [21.5, 45, 0, 33.5]
    assert "dtype=torch.float16" in row["model_next_step"]


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".steps.csv"])
def test_no_control_character_reaches_a_file(suffix, tmp_path):
    assert written(hostile(), tmp_path / f"r{suffix}").replace("\n", "").isprintable()


def test_no_cell_is_a_formula(tmp_path):
    header, row, _ = csv.reader(io.StringIO(written(hostile(), tmp_path / "r.csv")))
    assert row[0] == f"'{SPELT_OUT}"
    assert not any(cell.startswith("=") for cell in header + row)


@pytest.mark.parametrize("name", [MARKUP, "[a](http://b.c) *d* `e` | f", "1. a", "- a", "--- "])
def test_markdown_shows_a_name_as_it_is(name, tmp_path):
    from markdown_it import MarkdownIt  # comes with rich

    report = replace(made_up(), layers=[entry(1, name)], python_parts=[PythonPartReport(name, "x")])
    tokens = MarkdownIt().enable("table").parse(written(report, tmp_path / "r.md"))
    pieces = [child for token in tokens for child in token.children or ()]
    assert {piece.type for piece in pieces} == {"text"}
    assert {name.strip(), f"{name} stays Python: it x."} <= {piece.content for piece in pieces}


def test_a_thumbnail_shows_the_whole_and_single_weights():
    weight = torch.ones(128, 64, 2, 2)
    weight[:, 1::2] = 0
    weight[64:] = 0
    weight[-1, -1, -1, -1] = 1
    views = masks.views(masks.thumbnail(weight))
    assert (views.corner == np.tile([1, 0], (32, 32))).all()
    assert np.allclose(views.whole[:16], 0.5, atol=0.04)
    assert views.whole[16:].nonzero() == ([15], [63])  # one weight is never rounded away
    assert masks.views(masks.thumbnail(torch.ones(3, 5))).whole.tolist() == [[1] * 5] * 3
    assert [masks.views(text) for text in ("", "9x9:AA==:AA==", "1x1:A:A")] == [None] * 3


def test_a_report_survives_json_and_old_ones_lack_the_new_fields():
    data = json.loads(json.dumps(made_up().to_dict()))
    assert Report.from_dict(data) == made_up()
    del data["layers"][0]["mask_picture"], data["layers"][0]["waves"], data["steps"], data["advice"]
    assert "Next step" not in str(Report.from_dict(data))
    assert Report.from_dict(data).layers[0].mask_picture == ""


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("name", 3, r"layers\[0\].name must be a str"),
        ("sparsity", "0.5", "sparsity must be a finite number"),
        ("sparsity", 1.5, "share over 1"),
        ("microseconds", float("nan"), "microseconds must be"),
        ("tiles", True, "tiles must be a count"),
        ("weight_shape", [0, 3], "impossible weight_shape"),
        ("batch_size", 5, "which model_times lacks"),
        ("trials", [{"kernel": "csr"}], "lacks the field 'microseconds'"),
        ("colour", "red", "unknown field 'colour'"),
    ],
)
def test_a_wrong_value_is_refused_by_name(field, value, message):
    data = made_up().to_dict()
    data["layers"][0][field] = value
    with pytest.raises(SparsifyError, match=message):
        Report.from_dict(data)


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


@settings(max_examples=150)
@given(st.data())
def test_whatever_is_accepted_can_be_shown(choices):
    data = made_up().to_dict()
    places = list(slots(data))
    owner, key = places[choices.draw(st.integers(0, len(places) - 1))]
    odd = [None, 0, 1, -1, 5e-324, 1e18, 10**5000, "", "csr", [], {}, [[]], True]
    owner[key] = odd[choices.draw(st.integers(0, len(odd) - 1))]
    try:
        report = Report.from_dict(data)
    except SparsifyError as error:
        assert str(error).startswith("report")
    else:
        assert all(FORMATS[suffix](report) for suffix in SUFFIXES)


def test_a_notebook_gets_one_frame_and_nothing_else(tmp_path):
    tags = []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(hostile()._repr_html_())
    ((tag, attributes),) = tags
    assert (tag, attributes["sandbox"]) == ("iframe", "")
    assert attributes["srcdoc"] == written(hostile(), tmp_path / "r.html")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report's page, which must fetch nothing and log nothing."""
    page, events = browser.new_page(offline=True), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))

    def open_page(report):
        report.save(tmp_path / "r.html")
        page.goto((tmp_path / "r.html").as_uri())
        return page

    yield open_page
    page.close()
    assert events == [(tmp_path / "r.html").as_uri()]


def test_the_switch_shows_one_batch_size(visit):
    page = visit(made_up())
    assert page.locator(".speed:visible").all_inner_texts() == ["3.00\N{MULTIPLICATION SIGN}"]
    assert page.locator("summary:visible").count() == 2
    page.get_by_role("radio", name="8").check()
    assert page.locator(".speed:visible").all_inner_texts() == ["1.50\N{MULTIPLICATION SIGN}"]
    assert page.locator("summary:visible").count() == 1
    page.keyboard.press("ArrowLeft")
    assert page.locator("summary:visible").count() == 2


def test_a_layer_opens_on_its_candidates_reason_and_mask(visit):
    from PIL import Image  # comes with torchvision

    layer = visit(made_up()).locator("details").first
    before, after = (bar.bounding_box()["width"] for bar in layer.locator(".bars .bar").all())
    assert before / after == pytest.approx(4, rel=0.02)
    assert not layer.locator(".reason").is_visible()
    layer.locator("summary").click()
    assert layer.locator(".reason").inner_text() == "csr wins, at 4.00x"
    assert layer.locator("th").all_inner_texts() == ["csr", "dense", "tiled"]
    picture = Image.open(io.BytesIO(layer.locator(".mask.whole").screenshot())).convert("L")
    full, empty = (picture.getpixel((picture.width * i // 4, picture.height // 2)) for i in (1, 3))
    assert full < 100 and empty > 200


def test_names_stay_text_and_fit_a_phone(visit):
    page = visit(hostile())
    page.set_viewport_size({"width": 360, "height": 700})
    page.locator("summary").first.click()
    assert page.locator(".name b").first.inner_text() == SPELT_OUT
    assert page.locator("img, script, iframe").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_two_reports_in_a_notebook_touch_neither_it_nor_each_other(browser):
    page = browser.new_page(offline=True)
    page.set_content(f"<h1>Notebook</h1>{made_up()._repr_html_() * 2}")
    first, second = (page.frame_locator("iframe").nth(index) for index in range(2))
    first.get_by_role("radio", name="8").check()
    assert first.locator(".speed:visible").inner_text().startswith("1.50")
    assert second.locator(".speed:visible").inner_text().startswith("3.00")
    assert page.evaluate("getComputedStyle(document.querySelector('h1')).fontSize") == "32px"
