"""The manual's names exist, and its links lead somewhere."""

import importlib
import re

import pytest

from tests.helpers.paths import ROOT
from vae_modules import load_vae

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
API = re.findall(r"(?m)^\| `([\w.]+)` \| ([^|]+) \|", (ROOT / "docs/api.md").read_text(encoding="utf-8"))


def test_every_name_of_the_api_reference_exists(model):
    vae = load_vae(model)
    objects = {"vae": vae, "vae.latent_scale": vae.latent_scale}
    missing = []
    for home, names in API:
        owner = objects[home] if home in objects else importlib.import_module(home)
        missing += [f"{home}.{name}" for name in re.findall(r"`(\w+)`", names) if not hasattr(owner, name)]
    assert len(API) > 40
    assert not missing


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text(encoding="utf-8"))
    texts = (re.sub(r"\]\(.*?\)", "", heading) for heading in headings)
    return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in texts}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken
