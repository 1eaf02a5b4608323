import csv
import html
import itertools
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.spatial import KDTree

import mkcf
from mkcf.core import layout
from mkcf.jobs.evaluate import Pairing
from mkcf.jobs.fitted import Fitted
from mkcf.jobs.report import job
from mkcf.jobs.report.clusters import Comparison, Level
from tests.helpers import blobs, gaussian_kernel, labels_in, read_tsv, refused, run
from tests.io.dataset.common import Said
from tests.test_docs import run_script

pytest.importorskip("jinja2")

SCRIPT = "</script><script>alert(1)</script>"
LINK = '<a href="https://a.invalid">&amp;</a>'
LONG = "a name that is alike for its first sixty characters, and then: "
CLASSES = [SCRIPT, LINK, LONG + "x", LONG + "y"]
FEATURES = [SCRIPT, LINK, '" onclick="alert(1)', LONG + "z"]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


def write_table(path, rows):
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows(rows)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """A report on clusters of 50, 30 and 20, and their labels.tsv. Every name is awkward.

    Cluster 0 holds the classes 0 and 1, and class 2 is split between the clusters 1 and 2.
    """
    folder = tmp_path_factory.mktemp("three")
    groups, classes = np.repeat([0, 1, 2], [50, 30, 20]), np.repeat([0, 1, 2, 3], [25, 25, 45, 5])
    points = 5 * np.eye(4)[groups] + np.random.default_rng(0).standard_normal((100, 4))
    ids = [f"{SCRIPT}{LONG}{row:02}" for row in range(100)]
    write_table(folder / "<img>.csv", [["id", *FEATURES], *zip(ids, *points.T, strict=True)])
    truth = list(zip(ids, np.take(CLASSES, classes), strict=True))
    write_table(folder / "truth.csv", [("id", "label"), *truth[::-1]])
    store = mkcf.build_kernels(folder / "<img>.csv", folder / "kernels.zarr")
    mkcf.cluster(store, 3, folder / "<img>fit", method="asnmf-srp")
    page = mkcf.report(folder / "<img>fit", folder / "page.html", truth=folder / "truth.csv")
    return page, read_tsv(folder / "<img>fit/labels.tsv")


@pytest.fixture(scope="module")
def hundred(tmp_path_factory):
    """A report on a sweep of two views, at 100 clusters."""
    folder = tmp_path_factory.mktemp("hundred")
    points, truth = blobs(800, 12, 100)
    np.save(folder / "truth.npy", truth)
    store = mkcf.build_kernels([points[:, :8], -1e7 * points[:, 8:]], folder / "kernels.zarr")
    mkcf.sweep(store, [90, 100], folder / "sweep", max_iter=2)
    return mkcf.report(folder / "sweep/smkcf-k100", folder / "p.html", truth=folder / "truth.npy")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a report. Nothing else may be fetched, and nothing may complain."""
    pages, events = [], []

    def visit(path, **device):
        pages.append(page := browser.new_page(offline=True, **device))
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(error))
        page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda sent: sent.is_navigation_request() or events.append(sent))
        page.goto(path.resolve().as_uri())
        return page

    yield visit
    for page in pages:
        page.close()
    assert events == []


def tooltip(page, target):
    target.hover(force=True)
    return page.inner_text("#tip")


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


def words(path, section):
    """The text of one section, without a browser."""
    part = re.search(rf'(?s)<(section|dl) id="{section}">(.*?)</\1>', path.read_text("utf-8"))[2]
    return html.unescape(" ".join(re.sub("<[^>]*>", "", part).split()))


def printed_commands(path):
    return list(map(html.unescape, re.findall("(?s)<pre.*?>(.*?)</pre>", path.read_text("utf-8"))))


def pasted(page):
    """What the clipboard holds."""
    page.evaluate("document.body.append(document.createElement('textarea'))")
    page.press("textarea", "ControlOrMeta+v")
    text = page.input_value("textarea")
    page.locator("textarea").evaluate("field => field.remove()")
    return text


def is_on_the_map(page, selector):
    """Whether the middle of something lies in the part of the map that is in view."""
    box, window = (page.locator(one).bounding_box() for one in (f"{selector}:visible", "#window"))
    axes = ("x", "width"), ("y", "height")
    return all(0 < box[at] + box[size] / 2 - window[at] < window[size] for at, size in axes)


def test_the_questions_are_answered_and_names_stay_text(visit, three):
    page = visit(three[0])
    assert page.inner_text("h1") == "100 samples in 3 clusters"
    assert page.inner_text("#name") == "<img>fit"
    assert texts(page, "#summary dd")[0] == "<img>.csv. Each sample is described by 4 features."
    assert "not the probability" in page.inner_text("#summary + .terms")
    assert texts(page, "#merges li") == [f"0 is the main one of {SCRIPT} (100%), {LINK} (100%)"]
    assert texts(page, "#worst li")[0] == f"Class {CLASSES[3]}: 25% with 2"
    assert texts(page, "#splits li") == [f"Class {CLASSES[2]}: 67% in 1 33% in 2"]
    firsts = page.locator("#clusters .markers .piece:first-child .name").all_text_contents()
    assert firsts == FEATURES[:3]
    assert page.locator("img, [onclick], a[href^=http]").count() == 0


def test_tooltips_agree_with_the_labels_and_give_whole_names(visit, three):
    page, table = visit(three[0]), three[1]
    labels, confidence = np.array(table["cluster"], int), np.array(table["confidence"], float)
    for row in (int(confidence.argmin()), 70, 99):
        page.fill("#search", table["id"][row][-20:])
        assert page.inner_text("#picked h3").startswith(f"Cluster {labels[row]}")
        assert tooltip(page, page.locator("#ring")) == page.inner_text("#matches")
        name, numbers, _ = page.inner_text("#tip").split("\n")
        assert name == table["id"][row]
        found = list(map(float, re.findall(r"[\d.]+", numbers)))
        assert found == pytest.approx([labels[row], confidence[row]], abs=0.0051)
    box = tooltip(page, page.locator("#clusters .box").nth(2))
    ends = re.search(r"5th to 95th percentile: (\S+) to (\S+)", box).groups()
    expected = np.percentile(confidence[labels == 2], [5, 95])
    assert list(map(float, ends)) == pytest.approx(expected, abs=0.0051)
    cell = tooltip(page, page.locator("#confusion i").last)
    assert cell == f"{CLASSES[3]}\n5 samples in cluster 2: 100% of the class"
    assert tooltip(page, page.locator("#confusion .name").last) == CLASSES[3]
    page.fill("#search", "nobody")
    assert page.inner_text("#matches") == "No sample has that id."
    assert page.locator(".picked").count() == 0


def test_copied_names_are_whole_and_apart(visit, three):
    page = visit(three[0])
    page.locator("#clusters .ids").first.select_text()
    page.keyboard.press("ControlOrMeta+c")
    copied = pasted(page).strip().split(f", {SCRIPT}")
    assert len(copied) == 3
    assert {copied[0], *(SCRIPT + rest for rest in copied[1:])} < set(three[1]["id"][:50])


def test_markers_are_copied_with_their_marks(visit, three):
    page, table = visit(three[0]), mkcf.markers(three[0].with_name("<img>fit"))
    rows = zip(table["cluster"], table["feature"], table["score"], strict=True)
    expected = [name + "↓" * (score < 0) for cluster, name, score in rows if cluster == 1]
    assert 0 < "".join(expected).count("↓") < len(expected)
    page.locator("#clusters .markers").nth(1).select_text()
    page.keyboard.press("ControlOrMeta+c")
    assert pasted(page).strip() == ", ".join(expected)
    page.locator("#clusters .copy").nth(1).click()
    assert pasted(page).splitlines() == expected
    page.locator(".key:visible .chip").first.click()
    page.locator("#picked .copy").click()
    assert pasted(page).splitlines()[0] == FEATURES[0]


@pytest.mark.parametrize("table", [".marker-table", "#clusters .markers"])
def test_a_double_click_selects_a_whole_name_and_moves_nothing(visit, three, table):
    page = visit(three[0])
    page.locator(".key:visible .chip").nth(1).click()
    before = page.inner_text("main")
    page.locator(f"{table} .name:visible", has_text=LINK).first.dblclick()
    page.keyboard.press("ControlOrMeta+c")
    assert page.inner_text("main") == before
    assert pasted(page) == LINK


def test_the_zoomed_map_keeps_to_the_found_sample_and_the_picked_cluster(visit, hundred):
    page = visit(hundred)
    page.fill("#search", "123")
    for _ in range(4):
        page.get_by_label("Zoom in").click()
    assert is_on_the_map(page, "#ring")
    middles = [page.locator(part).bounding_box() for part in ("#ring", "#window")]
    ring, window = (box["x"] + box["width"] / 2 for box in middles)
    assert ring == pytest.approx(window, abs=10)
    for cluster in (5, 40, 99):
        page.locator(".key:visible .chip").nth(cluster).click()
        assert is_on_the_map(page, "#sheet b.picked")


def test_on_a_phone_the_map_stays_in_view_when_a_chip_is_tapped(visit, three, hundred):
    for path in (three[0], hundred):
        page = visit(path, **PHONE)
        page.locator("#window").evaluate("map => map.scrollIntoView()")
        for chip in (
            page.locator(".key:visible .chip").first,
            page.locator(".key:visible .chip").last,
        ):
            chip.tap()
            assert chip.get_attribute("aria-pressed") == "true"
            assert page.locator("#window").bounding_box()["y"] == pytest.approx(0, abs=2)


def test_the_rows_that_the_text_names_are_not_folded_away(visit):
    points, _ = blobs(240, 8, 3)
    mkcf.sweep(mkcf.build_kernels(points), range(2, 12), "sweep", max_iter=2)
    table = read_tsv("sweep/sweep.tsv")
    last = table["clusters"][table["rank"].index("10")]
    np.save("truth.npy", labels_in(f"sweep/smkcf-k{last}"))
    page = visit(mkcf.report("sweep", truth="truth.npy"))
    assert f"agrees best with {last}" in page.inner_text("#number")
    assert "A number ranks high if" in page.inner_text("#number")
    assert texts(page, "#ranking tbody tr:visible td:nth-child(2)")[6:] == [last]


def test_captions_stand_wherever_a_sample_does(visit):
    """The columns of the embedding are not offered as markers."""
    points, topics = blobs(120, 128, 3)
    np.save("embedding.npy", points / np.linalg.norm(points, axis=1, keepdims=True))
    np.savetxt("ids.txt", [f"doc{row}" for row in range(120)], "%s")
    titles = {f"doc{row}": f'{SCRIPT}, "{topic}": #{row}.' for row, topic in enumerate(topics)}
    rows = [(name, "some, text", title) for name, title in titles.items()]
    write_table("docs.csv", [("id", "body", "title"), *rows[:0:-1]])
    mkcf.cluster(mkcf.build_kernels("embedding.npy", ids="ids.txt"), 3, "fit")
    said = Said()
    page = visit(mkcf.report("fit", captions="docs.csv::title", reporter=said))
    assert "1 of the 120 samples have no caption" in said.warnings
    shown = [text.rsplit(" ", 1) for text in texts(page, "#clusters .caption")]
    assert len(shown) >= 8
    assert all(titles[name] == title for title, name in shown)
    page.fill("#search", "#77.")
    assert tooltip(page, page.locator("#ring")).split("\n")[:2] == ["doc77", titles["doc77"]]
    assert "The features are an embedding" in page.inner_text("#markers")
    assert page.locator(".markers, .dots").count() == 0


@pytest.mark.parametrize(
    ("ids", "cause"), [(["x", "y", "z"], "share no id"), (["s0", "s1", "s0"], "more than once")]
)
def test_captions_that_cannot_be_matched_are_refused(ids, cause):
    np.savetxt("ids.txt", [f"s{row}" for row in range(30)], "%s")
    mkcf.cluster(mkcf.build_kernels(blobs(30)[0], ids="ids.txt"), 2, "fit")
    write_table("docs.csv", [("id", "title"), *zip(ids, "abc", strict=True)])
    with pytest.raises(mkcf.InputError, match=cause):
        mkcf.report("fit", captions="docs.csv::title")


def test_samples_without_ids_take_their_captions_in_order():
    points, _ = blobs(30, 8, 2)
    mkcf.cluster(mkcf.build_kernels(points), 2, "fit")
    write_table("docs.csv", [("id", "title"), *((row + 1, f"row {row}:") for row in range(30))])
    with pytest.raises(mkcf.InputError, match="same order, add --id-column none"):
        mkcf.report("fit", captions="docs.csv::title")
    text = words(mkcf.report("fit", captions="docs.csv::title", id_column="none"), "clusters")
    pairs = re.findall(r"row (\d+): (\d+)", text)
    assert len(pairs) == 6
    assert all(row == name for row, name in pairs)


def test_a_cluster_chosen_anywhere_is_picked_out_everywhere(visit, hundred):
    page = visit(hundred)

    def picked():
        places = "#sheet path", "#clusters tr", ".dots th", ".marker-table tr", "#confusion u"
        found = [page.locator(f"{place}.picked:visible") for place in places]
        (cluster,) = {one.first.get_attribute("data-cluster") for one in found[1:]}
        assert found[0].count() > 0
        assert page.locator(f".picked:not([data-cluster~='{cluster}'])").count() == 0
        return cluster

    page.locator(".key:visible .chip").nth(77).press("Enter")
    assert picked() == "77"
    page.locator("#clusters tbody tr").nth(3).locator("td").first.click()
    assert picked() == "3"
    page.locator("#confusion i[data-cluster='50']").first.click()
    assert picked() == "50"
    page.fill("#search", "123")
    page.keyboard.press("Escape")
    assert page.locator(".picked").count() == 0
    page.fill("#search", "123")
    own = picked()
    page.get_by_text("Clear").click()
    page.locator("#ring").click()
    assert picked() == own


def test_the_levels_nest_and_can_be_switched(visit):
    rng = np.random.default_rng(0)
    centers = rng.normal(0, 40, (3, 10))[np.arange(12) % 3] + rng.normal(0, 4, (12, 10))
    mkcf.cluster(mkcf.build_kernels(rng.normal(centers[rng.integers(12, size=900)])), 12, "fit")
    levels, path = read_tsv("fit/levels.tsv"), mkcf.report("fit")
    page = visit(path)
    assert texts(page, "#nesting label") == list(levels)[1:]
    for coarse, fine in set(zip(levels["k3"], levels["k12"], strict=True)):
        above, below = (
            page.locator(f"#nesting [data-tip^='cluster {name}:']").bounding_box()
            for name in (f"{coarse} of k3", f"{fine} of k12")
        )
        assert 0 < below["x"] + below["width"] / 2 - above["x"] < above["width"]
    page.fill("#search", "123")
    page.locator("#nesting label", has_text=re.compile("^k3$")).click()
    own = levels["k3"][123]
    assert texts(page, ".key:visible .chip") == ["0", "1", "2"]
    assert page.inner_text("#picked h3").startswith(f"Cluster {own} of k3")
    assert page.inner_text("#picked td:first-of-type") == str(levels["k3"].count(own))
    dots = page.locator("#sheet path.picked:visible").evaluate_all(
        "all => all.map(p => p.outerHTML)"
    )
    assert "".join(dots).count("h.1") == levels["k3"].count(own)
    assert f"cluster {own} of k3" in tooltip(page, page.locator("#ring"))
    page.locator("#clusters tbody .chip").first.click()
    assert page.locator(".key:visible .chip").count() == 12

    page = visit(path, java_script_enabled=False)
    page.locator("#level-k3").check()
    assert page.locator(".level:visible tbody tr, .key:visible .chip").count() == 3 + 3
    page = visit(path, **PHONE)
    page.locator("#level-k3").tap()
    assert page.evaluate(UNREACHABLE) == []
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_threshold_with_thousands_of_single_samples_makes_a_short_page(visit):
    points = np.vstack([blobs(90, 3, 3)[0], np.random.default_rng(0).uniform(50, 9e4, (3000, 3))])
    np.save("points.npy", points)
    mkcf.build_kernels("points.npy", scale="none", metric="euclidean")
    mkcf.cluster("kernels.zarr", output="fit", threshold=3)
    several = np.count_nonzero(np.bincount(labels_in("fit")) > 1)
    path = mkcf.report("fit")
    page = visit(path)
    assert "3,000 of them hold a single sample. The threshold of 3" in words(path, "summary")
    assert page.locator(".key:visible .chip").count() == several <= 3
    assert page.locator("*").count() < 1000
    firsts = texts(page, "#clusters .ids .name:first-child")
    assert firsts == read_tsv("fit/clusters.tsv")["representative"][:several]
    page.fill("#search", "3089")
    assert f"cluster {labels_in('fit')[3089]}," in page.inner_text("#matches")
    run_script(*printed_commands(path))
    np.testing.assert_array_equal(labels_in("again"), labels_in("fit"))


@pytest.mark.parametrize("linked", [0, 2])
def test_samples_without_links_get_a_page(linked):
    rows = [(row, row) for row in range(40)] + [(row, row + 1) for row in range(linked)]
    write_table("edges.csv", [("source", "target"), *rows])
    mkcf.cluster(mkcf.build_kernels("edges.csv", layout="edges"), "auto", "fit")
    write_table("truth.csv", [("id", "label"), *((row, row % 2) for row in range(40))])
    assert "hold a single sample" in words(mkcf.report("fit", truth="truth.csv"), "summary")


@pytest.mark.parametrize("threshold", [1e-6, 6, 1e6])
def test_any_threshold_gets_a_page(threshold):
    """All samples are single, one is, or none is."""
    points = np.vstack([blobs(8, 3, 2)[0], [90, 90, 90]])
    store = mkcf.build_kernels(points, scale="none", metric="euclidean")
    clusters = mkcf.cluster(store, output="fit", threshold=threshold).run["clusters"]
    assert mkcf.report("fit").read_text("utf-8").count('class="box"') == clusters


def test_samples_in_no_cluster_are_counted(visit):
    points, truth = blobs(200)
    np.save("truth.npy", [*truth, *[9] * 5])
    store = mkcf.build_kernels(np.vstack([points, 200 + points[:5] / 10]), scale="none")
    mkcf.cluster(store, "auto", "fit", min_size=10)
    page = visit(mkcf.report("fit", truth="truth.npy"))
    assert "5 samples (2%) are in no cluster" in page.inner_text("#summary")
    assert texts(page, ".key:visible li") == ["5 samples in no cluster"]
    assert texts(page, "#worst li") == ["Class 9 is in no cluster"]
    page.fill("#search", "204")
    assert "in no cluster" in page.inner_text("#matches")


def test_the_table_of_markers_sorts(visit, three):
    page = visit(three[0])
    scores = list(map(float, texts(page, ".marker-table td:nth-child(3)")))
    for expected in (sorted(scores), sorted(scores, reverse=True)):
        page.get_by_role("button", name="Score").press("Enter")
        assert list(map(float, texts(page, ".marker-table td:nth-child(3)"))) == expected != scores


UNREACHABLE = """() =>
  [...document.querySelectorAll("button, input, select, summary, table, figure, h2")]
  .filter((element) => element.checkVisibility())
  .filter((element) => {
    element.scrollIntoView({ block: "center" });
    const box = element.getBoundingClientRect();
    const onTop = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
    return box.left < 0 || box.right > 390 || !element.contains(onTop);
  })
  .map((element) => element.outerHTML.slice(0, 200))"""


def test_a_phone_shows_everything_and_scrolls_only_down(visit, three, hundred):
    for path in (three[0], hundred):
        page = visit(path, **PHONE)
        page.locator(".key:visible .chip").last.tap()
        page.get_by_label("True class", exact=True).check()
        labels = page.locator(".class-name:visible")
        boxes = labels.evaluate_all("all => all.map(label => label.getBoundingClientRect())")
        assert len(boxes) > 1
        for a, b in itertools.combinations(boxes, 2):
            across = a["right"] <= b["left"] or b["right"] <= a["left"]
            assert across or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]
        page.get_by_label("Cluster", exact=True).check()
        page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
        assert page.evaluate(UNREACHABLE) == []
        assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.locator("#window").evaluate("map => map.scrollIntoView()")
    before, touch = page.evaluate("scrollY"), page.context.new_cdp_session(page)
    for kind, y in (("touchStart", 300), ("touchMove", 200), ("touchMove", 100)):
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 200, "y": y}]})
    page.wait_for_timeout(200)
    assert page.evaluate("scrollY") > before + 50


def test_the_page_works_without_scripts(visit, three):
    page = visit(three[0], java_script_enabled=False)
    assert page.locator("#sheet path:visible").count() == 3
    assert page.locator(".dots i:visible, #confusion i:visible").count() == 4 * 3 + 5
    assert page.locator("#search").is_hidden()
    page.get_by_label("Cluster", exact=True).press("ArrowRight")
    assert texts(page, ".key:visible li")[0] == "under 0.25"


def test_a_result_that_leaves_out_whole_clusters_gets_a_page():
    points, truth = blobs(40, 8, 1)
    np.save("truth.npy", truth)
    store = mkcf.build_kernels(points)
    least = float(np.sort(mkcf.cluster(store, 8).confidence)[-5])
    left_out = np.count_nonzero(mkcf.cluster(store, 8, "fit", min_confidence=least).labels < 0)
    summary = words(mkcf.report("fit", truth="truth.npy"), "summary")
    assert re.search(rf"{left_out} samples \(\d+%\) are in no cluster", summary)


def test_doubtful_clusters_are_named():
    """One ball is cut in two, beside two that stand apart."""
    points = np.random.default_rng(0).standard_normal((260, 30))
    points[:90] += 20
    points[90:180] -= 20
    mkcf.cluster(mkcf.build_kernels(points), 4, "fit")
    summary = words(mkcf.report("fit"), "summary")
    assert re.search(r"3 It[^:]*? of its links to cluster 2", summary)
    assert not re.search(r"\b[01] It", summary)


def test_a_cluster_with_nine_tenths_of_the_samples_is_doubtful():
    points = np.random.default_rng(0).standard_normal((300, 5))
    points[:30] += 20
    mkcf.cluster(mkcf.build_kernels(points), 2, "fit")
    assert "1 of the 2: 0 It holds 90% of the samples" in words(mkcf.report("fit"), "summary")


def test_classes_are_merged_if_they_have_the_same_main_cluster():
    """Cluster 0 holds under half of class b. Class c is in no cluster."""
    labels = np.repeat([0, 0, 1, 2, -1, -1], [10, 4, 3, 2, 1, 2])
    classes = np.repeat(["a", "b", "c"], [10, 10, 2])
    truth = Comparison(Level("k3", labels, True), Pairing(np.arange(22), classes), "truth")
    assert [[piece[:3] for piece in pieces] for pieces in truth.merges()] == [
        [("a", 0, 1), ("b", 0, 0.4)]
    ]
    assert truth.worst() == [("b", 1, 0.3, 0.3), ("a", 0, 1, 10 / 14)]
    assert truth.unclustered() == ["c"]
    assert truth.scores == mkcf.evaluate(labels, classes)
    assert truth.scores["purity"] == 18 / 22  # Each sample in no cluster is pure.


def test_views_of_equal_weight_are_told_apart_in_words():
    """The last view has the best markers, and the first has none."""
    rng, groups = np.random.default_rng(0), np.arange(150) % 3
    gaps = {"noise": 0, "faint": 2, "sharp": 9}
    np.savez("views.npz", **{n: rng.normal(gap * np.eye(4)[groups]) for n, gap in gaps.items()})
    mkcf.cluster(mkcf.build_kernels("views.npz"), 3, "fit", weights=dict.fromkeys(gaps, 1))
    page = mkcf.report("fit")
    assert re.search(
        "All the arrays had about the same weight.* links of sharp agree best.* sharp has the "
        "strongest markers. The clusters find almost no support in noise.",
        words(page, "arrays"),
    )
    assert re.findall(r"(\w+): column", words(page, "clusters"))[:2] == ["sharp", "faint"]


@pytest.mark.parametrize(
    ("clusters", "options"),
    [(1, {}), (210, {"max_iter": 0}), (4, {"method": "gnmf", "preset": "paper"})],
)
def test_any_result_gets_a_page(clusters, options):
    points, truth = blobs(420, 8, clusters)
    np.save("truth.npy", truth)
    mkcf.cluster(mkcf.build_kernels(gaussian_kernel(points)), clusters, "fit", **options)
    page = mkcf.report("fit", truth="truth.npy")
    several = np.count_nonzero(np.bincount(labels_in("fit")) > 1)
    assert page.read_text("utf-8").count('class="box"') == min(several, 200)
    assert f"ARI{mkcf.evaluate('fit', truth)['ari']:.3f}" in words(page, "truth")
    assert clusters == 1 or "holds no features" in words(page, "markers")


def test_rounding_noise_is_not_drawn():
    mkcf.cluster(mkcf.build_kernels(blobs(60)[0]), 4, "fit")
    rows = "iteration\tconstant\tfit\n0\t500.00000000000006\t-7.2\n1\t499.99999999999994\t-7.3\n"
    Path("fit/trace.tsv").write_text(rows)
    assert re.findall("<figcaption>(.*)</", mkcf.report("fit").read_text("utf-8")) == ["Fit"]


def test_absent_samples_and_batches_are_shown():
    points, truth = blobs(80, 6, 4)
    partial = np.where(truth[:, None] == truth[0], np.nan, points[:, 3:])
    np.save("batch.npy", np.arange(80) % 2)
    np.save("whole.npy", points)
    np.save("partial.npy", partial)
    store = mkcf.build_kernels(["whole.npy", "partial.npy"], missing="skip", batch="batch.npy")
    result = mkcf.cluster(store, 4, "fit")
    page = mkcf.report("fit")
    assert "partial holds only 60 of the samples" in words(page, "summary")
    assert "partial 3 features 60" in words(page, "arrays")
    assert "Batch" in words(page, "map")
    assert "in the 60 samples that it has" in words(page, "markers")
    absent = set(re.findall(r"cluster (\d) has no sample in this view", page.read_text("utf-8")))
    assert absent == {str(result.labels[0])}


def test_a_chosen_number_and_given_weights_are_shown():
    points = blobs()[0]
    np.save("left.npy", points[:, :4])
    np.save("right.npy", points[:, 4:])
    store = mkcf.build_kernels(["left.npy", "right.npy"])
    choice = mkcf.cluster(store, "auto", "fit", weights={"left": 1, "right": 3}).run["choice"]
    page = mkcf.report("fit")
    assert f"chose this number, and the choice was {choice['verdict']}" in words(page, "summary")
    assert f"best first: {', '.join(map(str, choice['runners_up']))}." in words(page, "number")
    assert "right mattered most, with 75% of the weight" in words(page, "arrays")
    assert re.search("set by hand.* right 4 features 200 75%.* left .* 25%", words(page, "arrays"))


def test_a_sweep_is_ranked_and_scored():
    points, truth = blobs()
    np.save("truth.npy", truth)
    mkcf.sweep(mkcf.build_kernels(points), [4, 6, 7], "sweep")
    for source, clusters in (("sweep", 4), ("sweep/smkcf-k6", 6)):
        page = mkcf.report(source, truth="truth.npy")
        assert f"samples in {clusters} clusters" in page.read_text("utf-8")
        number = words(page, "number")
        assert "ranks 4 first" in number
        assert "agrees best with 4" in number
        assert all(f"{ari:.3f}" in number for ari in mkcf.evaluate("sweep", truth)["ari"])
    with pytest.raises(mkcf.InputError, match="is a sweep"):
        mkcf.predict("sweep", points)


def test_the_printed_commands_give_the_same_labels_and_a_sweep(monkeypatch):
    """The paths need quotes, the store was clustered from another folder, and it is gone."""
    np.save("it's $HOME.npy", blobs(90, 5, 1)[0])
    mkcf.build_kernels("it's $HOME.npy", "my store.zarr", neighbors=12, scale="standard")
    mkcf.sweep("my store.zarr", [2, 3], "sweep")
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir("sweep")
        mkcf.cluster("../my store.zarr", 3, "stranger-k3", seed=5, neighbors=8)
    others, again = printed_commands(mkcf.report("sweep/stranger-k3"))
    shutil.rmtree("my store.zarr")
    run_script(f"{again}\n{others}")
    for result in ("again", "others/smkcf-k3"):
        np.testing.assert_array_equal(labels_in(result), labels_in("sweep/stranger-k3"))
    assert "mkcf tried 5 numbers" in words(Path("others.html"), "number")


def test_a_map_through_few_landmarks_keeps_neighbours_together(monkeypatch):
    """One cluster holds a long curve. Only the links say where along it a sample lies."""
    monkeypatch.setattr(job, "MAP_POINTS", 300)
    rng = np.random.default_rng(0)
    along = rng.random(6000)
    points = np.column_stack([along, np.sin(6 * along), rng.random(6000) / 20])
    points[:15] += 10
    result = mkcf.cluster(mkcf.build_kernels(points, scale="none"), 1)
    labels = (np.arange(6000) < 15).astype(np.int32)
    (landmarks, places, stands_for), _ = job.follow_links(
        Fitted(result, None), Level("k2", labels, True)
    )
    assert (len(set(landmarks)), labels[landmarks].sum()) == (300, 15)
    assert np.median(np.abs(along[landmarks[stands_for]] - along)) < 0.02
    nearest = landmarks[KDTree(places).query(places, 2)[1][:, 1]]
    np.testing.assert_array_equal(labels[nearest], labels[landmarks])
    assert np.median(np.abs(along[nearest] - along[landmarks])) < 0.02  # 0.29 by chance


def test_in_many_dimensions_every_landmark_lies_with_its_cluster(monkeypatch):
    """Many are nobody's neighbour, and few links are drawn, as among millions of samples."""
    monkeypatch.setattr(job, "MAP_POINTS", 300)
    monkeypatch.setattr(layout, "DRAWN_LINKS", 600)
    result = mkcf.cluster(mkcf.build_kernels(blobs(6000, 40)[0]), 4)
    (landmarks, places, _), _ = job.follow_links(
        Fitted(result, None), Level("k4", result.labels, True)
    )
    nearest = landmarks[KDTree(places).query(places, 2)[1][:, 1]]
    np.testing.assert_array_equal(result.labels[nearest], result.labels[landmarks])


def test_the_links_are_those_of_the_whole_graph():
    """The store's lists take several blocks."""
    store = mkcf.build_kernels(np.random.default_rng(0).random((4000, 3)))
    result = mkcf.cluster(store, 4, max_iter=0)
    fitted, members = Fitted(result, None), np.eye(4)[result.labels]
    between = 0
    for number, weight in enumerate(fitted.weights):
        data, degree = fitted.store.kernel_arrays(number)
        indptr, indices = fitted.store.pattern_arrays(fitted.store.kernels[number].pattern)
        scaled = np.sqrt(degree)[:, None] * members
        between += weight * scaled.T @ (2 * csr_array((data, indices, indptr)) @ scaled - scaled)
    _, links = job.follow_links(fitted, Level("k4", result.labels, True))
    volumes = between.sum(axis=1)
    np.testing.assert_allclose(links.shares, between / volumes[:, None] * (1 - np.eye(4)), 1e-4)
    by_chance = np.sum((volumes / volumes.sum()) ** 2)
    assert links.agreements[0] == pytest.approx(np.trace(between) / volumes.sum() - by_chance)


def test_many_samples_make_a_small_page_within_the_least_budget():
    points, truth = blobs(25_000, 4)
    np.save("truth.npy", truth)
    mkcf.cluster(mkcf.build_kernels(points), 4, "fit")
    call = "report", "fit", "--truth", "truth.npy", "--max-memory"
    least = int(re.search(r"--max-memory (\d+)M", refused(*call, "201M"))[1])
    assert run(*call, f"{least}M").peak_mib <= least
    assert Path("fit.html").stat().st_size < 2 * 2**20
    assert "of 10,000 drawn at random" in words(Path("fit.html"), "map")


def test_long_ids_and_captions_fit_the_budget_that_a_refusal_names():
    points, truth = blobs(8000, 2)
    ids = [f"{row:x>5000}" for row in range(8000)]
    write_table("data.csv", [["id", "x", "y"], *zip(ids, *points.T, strict=True)])
    write_table("truth.csv", [["id", "label"], *zip(ids[::-1], truth[::-1], strict=True)])
    write_table("docs.csv", [["id", "text"], *((name, 2 * name) for name in ids)])
    mkcf.cluster(mkcf.build_kernels("data.csv"), 4, "fit")
    with pytest.raises(mkcf.BudgetError) as refusal:
        mkcf.report("fit", truth="truth.csv", captions="docs.csv::text", max_memory="100M")
    least = math.ceil(refusal.value.needed / 2**20)
    inputs = "--truth", "truth.csv", "--captions", "docs.csv::text"
    done = run("report", "fit", *inputs, "--max-memory", f"{least}M")
    assert done.peak_mib <= least


def test_only_a_report_is_replaced():
    mkcf.cluster(mkcf.build_kernels(blobs()[0]), 4, "fit")
    assert mkcf.report("fit").read_bytes() == mkcf.report("fit").read_bytes()
    Path("mine.html").write_text("<!DOCTYPE html>\n<p>Mine")
    with pytest.raises(mkcf.InputError, match="will not replace"):
        mkcf.report("fit", "mine.html")
    Path("fit/trace.tsv").write_text("iteration\tobjective\n0")
    with pytest.raises(mkcf.InputError, match=r"trace\.tsv is missing or damaged"):
        mkcf.report("fit")
