"""The manual's commands run, and its links lead somewhere."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mkcf
from tests.helpers import labels_in, read_tsv

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S)


def run_commands(page):
    script = "\n".join(block for block in blocks(page, "sh") if block.startswith(("mkcf ", "awk ")))
    assert script, f"{page} has no commands"
    run_script(script)
    tables = [*Path().rglob("*.tsv"), *Path().glob("*.txt")]
    assert [table for table in tables if table.read_text("utf-8").count("\n") < 2] == []


def run_script(script):
    if "mkcf report" in script:
        pytest.importorskip("jinja2")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script], check=True, env=os.environ | {"PATH": path}
    )


def test_the_recipes_find_the_planted_groups():
    runpy.run_path(ROOT / "examples/recipe_data.py")
    run_commands("docs/recipes.md")
    for result in (
        "clades",
        "species",
        "families",
        "folds",
        "by-structure",
        "types",
        "subgroups",
        "topics",
    ):
        assert mkcf.evaluate(result, "truth.tsv")["ari"] > 0.95, result

    truth = dict(zip(*read_tsv("truth.tsv").values(), strict=True))
    planted = {group for name, group in truth.items() if name.startswith("isolate")}
    chosen = Path("representatives.txt").read_text().split()
    assert sorted(truth[name] for name in chosen) == sorted(planted)

    old, new = read_tsv("families/labels.tsv"), read_tsv("new-families.tsv")
    family_of = {truth[name]: label for name, label in zip(old["id"], old["cluster"], strict=True)}
    assert new["cluster"] == [family_of.get(truth[name], "-1") for name in new["id"]]
    assert (len(new["id"]), len(Path("orphans.txt").read_text().split())) == (90, 6)

    page = Path("topics.html").read_text("utf-8")
    assert len(set(re.findall(r'class="caption">[\w ]+ (\w+) <', page))) == 23
    assert "columns mean nothing" in page

    assert labels_in("subtypes").tolist() == [0] * np.count_nonzero(labels_in("types") == 0)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/commands.md", "docs/big-jobs.md", "docs/after-clustering.md"]
)
def test_the_commands_run_on_the_demos_data(page):
    runpy.run_path(ROOT / "examples/demo_data.py")
    run_commands(page)
    names = {}
    exec(blocks("docs/formats.md", "python")[0], names)
    assert names["kernel"].shape == (1797, 1797)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
    ):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
