"""The built book, in a browser."""

import shutil
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit
from zipfile import ZipFile

import nbformat
import pandas as pd
import papermill
import pytest
from playwright.sync_api import expect, sync_playwright

from book import build
from medlib.downloads import NAMES
from tests.helpers import LABELS, write_table

pytestmark = pytest.mark.xdist_group("site")
# As long as Playwright waits for a click. Beside a training, a page's scripts can take over 5 s.
expect.set_options(timeout=30_000)
# The tables and formulas that a reader would have to scroll sideways, once the page has settled.
CUT_OFF = """async () => {
    await window.MathJax?.startup?.promise;
    await new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)));
    return [...document.querySelectorAll("article :is(table, div.math svg)")]
        .filter(one => one.getBoundingClientRect().right > innerWidth)
        .map(one => (one.closest("div.math")?.previousElementSibling ?? one).innerText);
}"""


@pytest.mark.parametrize("state", ["crashed", "never ran"])
def test_the_build_refuses_a_notebook_that_did_not_finish(state):
    cell = nbformat.v4.new_code_cell(
        "page.train()", execution_count=1 if state == "crashed" else None
    )
    cell.outputs = [nbformat.v4.new_output("error")] * (state == "crashed")

    with pytest.raises(SystemExit, match="crashed or never ran"):
        build.require_executed(nbformat.v4.new_notebook(cells=[cell]), "gmoe")


@pytest.fixture(scope="module")
def books(tmp_path_factory, tiny_resnet, tiny_vits):
    """The folders of the usual build and the offline one, and the scripts that npm fetched."""
    if not (shutil.which("chromium") and shutil.which("npm")):
        pytest.skip("needs Chromium and npm")
    folder = tmp_path_factory.mktemp("book")
    small = {"data": str(write_table(folder / "scans")), "store": str(folder / "store")}
    small |= {"epochs": 2, "device": "cpu"}
    grid = {"backbone": str(tiny_resnet), "ood_levels": [0], "sampling_percents": [100]}
    task = {"backbone": str(tiny_vits["general"]), "image_size": 32, "methods": ["linear"]}
    build.prepare(folder, {"your_grid": small | grid, "your_task": small | task})
    usual = build.publish(folder).parent.rename(folder / "usual")
    return usual, build.publish(folder, offline=True).parent, folder / "source/assets"


@pytest.fixture(params=["usual", "offline"])
def visit(request, books):
    """A phone's page, the site, and a list of problems. Nothing leaves this machine."""
    usual, offline, scripts = books
    problems = []

    def stay_inside(route):
        wanted = urlsplit(route.request.url).path
        local = scripts / ("tex-svg-full.js" if "mathjax@3" in wanted else Path(wanted).name)
        if request.param == "usual" and local.is_file():
            return route.fulfill(path=local, headers={"Access-Control-Allow-Origin": "*"})
        problems.append(f"asked for {route.request.url}")
        route.abort()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 375, "height": 700})
        page.route(lambda url: url.startswith("http"), stay_inside)
        page.on("console", lambda m: m.type == "error" and problems.append(f"{page.url}: {m.text}"))
        page.on("pageerror", lambda error: problems.append(f"{page.url}: {error}"))
        yield page, usual if request.param == "usual" else offline, problems


def test_the_book_is_whole_and_fits_a_phone(visit):
    page, site, problems = visit
    pages = [p for p in site.rglob("*.html") if not p.relative_to(site).parts[0].startswith("_")]
    links, anchors = set(), {}
    for path in pages:
        page.goto(path.as_uri())
        links |= set(page.eval_on_selector_all("a[href]", "all => all.map(a => a.href)"))
        anchors[path] = {"", *page.eval_on_selector_all("[id]", "all => all.map(e => e.id)")}
        if page.locator("article img:not([alt]), article img[alt*='_images/']").count():
            problems.append(f"{path.name} has a figure with no alt text")
        if page.evaluate("document.documentElement.scrollWidth") > 375:
            problems.append(f"{path.name} is wider than a phone")
        page.eval_on_selector_all("article details", "all => all.forEach(one => one.open = true)")
        problems += [f"{path.name} cuts off {text!r}" for text in page.evaluate(CUT_OFF)]
        if path.stem in NAMES and not page.locator(".cell_input:visible").count():
            problems.append(f"{path.name} shows no code")
        if str(site.parent) in path.read_text(encoding="utf-8") and "your" not in path.name:
            problems.append(f"{path.name} names the folder that it was built in")
    for link in map(urlsplit, links):
        target = Path(unquote(link.path))
        known = anchors.get(target, {unquote(link.fragment)})
        if link.scheme == "file" and not (target.exists() and unquote(link.fragment) in known):
            problems.append(f"broken link to {link.geturl()}")

    assert len(pages) > 35
    assert not problems


@pytest.mark.parametrize("name", ["medmnist_views", "medvtab_tables", "gmoe"])
def test_maths_and_explorers_work_and_can_be_read(visit, name):
    page, site, problems = visit
    page.goto((site / f"runs/{name}.html").as_uri())
    page.eval_on_selector_all("article details", "all => all.forEach(one => one.open = true)")
    expect(page.locator("mjx-container").first).to_be_attached()
    figure = page.locator(".widget-vbox img:visible")
    expect(figure).to_be_visible()
    for menu in page.locator(".widget-vbox select").all():
        before = figure.get_attribute("src")
        menu.select_option(index=1)
        expect(figure).not_to_have_attribute("src", before)

    assert figure.bounding_box()["width"] < 375
    figure.click()
    assert figure.bounding_box()["width"] >= 700
    assert not problems


def test_a_claims_link_lands_on_its_verdict(visit):
    page, site, _ = visit
    page.goto((site / "index.html").as_uri())
    page.get_by_role("link", name="Adapters beat prompts").click()
    page.wait_for_load_state()
    expect(page.locator(".widget-vbox").first).to_be_attached()

    expect(page.locator("#verdicts td").first).to_be_in_viewport()


@pytest.mark.parametrize(
    ("words", "found"),
    [
        ("spreadsheet", "start"),
        ("Excel", "start"),
        ("license", "datasets"),
        ("mixture of experts", "gmoe_by_hand"),
    ],
)
def test_the_search_finds_a_newcomers_words(visit, words, found):
    page, site, _ = visit
    page.goto(f"{(site / 'search.html').as_uri()}?q={quote(words)}")

    expect(page.locator(f"#search-results a[href*='{found}.html']").first).to_be_visible()


def test_a_download_draws_the_page_and_with_data_trains(books, miniature, table, tmp_path):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto((books[1] / "runs/medmnist_views.html").as_uri())
        links = page.eval_on_selector_all(".downloads a.download", "all => all.map(a => a.href)")
    notebook, tables = (Path(unquote(urlsplit(link).path)) for link in links)

    def scores(**parameters):
        papermill.execute_notebook(notebook, tmp_path / "done.ipynb", parameters, cwd=tmp_path)
        assert (tmp_path / "results/medmnist_views/figure_7.png").exists()
        return pd.read_csv(tmp_path / "results/medmnist_views/scores.csv")

    small = {name: value for name, value in miniature.items() if name != "out"}
    with ZipFile(tables) as archive, archive.open("scores.csv") as recorded:
        assert scores().equals(pd.read_csv(recorded))
    assert set(scores(data=str(table), **small).held_label) == set(LABELS)
