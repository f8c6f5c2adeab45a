"""The built book, in a browser."""

import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

from book import build


@pytest.mark.parametrize("state", ["crashed", "never ran"])
def test_the_build_refuses_a_notebook_that_did_not_finish(state):
    cell = nbformat.v4.new_code_cell(
        "page.train()", execution_count=1 if state == "crashed" else None
    )
    cell.outputs = [nbformat.v4.new_output("error")] * (state == "crashed")

    with pytest.raises(SystemExit, match="crashed or never ran"):
        build.require_executed(nbformat.v4.new_notebook(cells=[cell]), "gmoe")


@pytest.mark.skipif(
    not (shutil.which("chromium") and shutil.which("npm")), reason="needs Chromium and npm"
)
def test_the_offline_book_is_whole_and_its_widgets_work(miniature, miniature_task, table, tmp_path):
    trained = {
        "your_grid": miniature
        | {"data": str(table), "ood_levels": [0], "sampling_percents": [100]},
        "your_task": miniature_task | {"data": str(table), "methods": ["linear"]},
    }
    site = build.build(tmp_path / "book", offline=True, trained=trained).parent
    pages = [
        path for path in site.rglob("*.html") if not path.relative_to(site).parts[0].startswith("_")
    ]
    problems, links, anchors = [], set(), {}

    def stay_inside(route):
        problems.append(f"asked for {route.request.url}")
        route.abort()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 375, "height": 700})
        page.route(lambda url: url.startswith("http"), stay_inside)
        page.on("console", lambda m: m.type == "error" and problems.append(f"{page.url}: {m.text}"))
        page.on("pageerror", lambda error: problems.append(f"{page.url}: {error}"))
        for path in pages:
            page.goto(path.as_uri())
            links |= set(page.eval_on_selector_all("a[href]", "all => all.map(a => a.href)"))
            anchors[path] = {"", *page.eval_on_selector_all("[id]", "all => all.map(e => e.id)")}
            if page.locator("article img:not([alt]), article img[alt*='_images/']").count():
                problems.append(f"{path.name} has a figure with no alt text")
            if page.evaluate("document.documentElement.scrollWidth") > 375:
                problems.append(f"{path.name} is wider than a phone")

        for name in "medmnist_views", "medvtab_tables", "gmoe":
            page.goto((site / f"runs/{name}.html").as_uri())
            expect(page.locator("mjx-container").first).to_be_attached()
            figure = page.locator(".widget-vbox img:visible")
            expect(figure).to_be_visible()
            for menu in page.locator(".widget-vbox select").all():
                before = figure.get_attribute("src")
                menu.select_option(index=1)
                expect(figure).not_to_have_attribute("src", before)

    for link in map(urlsplit, links):
        target = Path(unquote(link.path))
        known = anchors.get(target, {unquote(link.fragment)})
        if link.scheme == "file" and not (target.exists() and unquote(link.fragment) in known):
            problems.append(f"broken link to {link.geturl()}")
    assert len(pages) > 25
    assert not problems
