"""The manual against the code."""

import inspect
import re

import pytest
from support.programs import ROOT

import optim_factories as of
from optim_factories.factories.compose import SharedOptions
from optim_factories.preflight.listing import factory_rows

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EVERY_SCHEDULE = {"warmup_steps", "warmup_ratio", "max_steps", "tokens_per_step", "interval", "frequency", "monitor"}
EVERY_SCHEDULE |= {"start_step"}
LEFT_OUT = {"optimizer": SharedOptions.__annotations__, "schedule": EVERY_SCHEDULE, "NeMo's name": (), "preset": ()}


def shown(parameter):
    if parameter.default is parameter.empty:
        return f"`{parameter.name}`"
    return (
        f"`{parameter.name}={parameter.default:g}`"
        if type(parameter.default) is float
        else f"`{parameter.name}={parameter.default!r}`"
    )


def reference_rows(kind):
    for name, summary, _ in factory_rows()[kind]:
        parameters = inspect.signature(getattr(of, name)).parameters.values()
        own = (p for p in parameters if p.name not in LEFT_OUT[kind] and not p.name.endswith("_tokens"))
        yield f"| `{name}` | {summary} | {', '.join(map(shown, own))} |"


@pytest.mark.parametrize("kind", LEFT_OUT)
def test_the_reference_has_every_factory_with_its_defaults(kind):
    page = (ROOT / "docs/reference.md").read_text().splitlines()
    assert [row for row in reference_rows(kind) if row not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readmes_python_runs(capsys):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL):
        exec(block, names)
    assert "wsd over 1,168,251 steps" in capsys.readouterr().out
    assert names["optimizer"].param_groups[0]["lr"] == pytest.approx(3e-4 / 101)


@pytest.mark.parametrize("page", ["your-own", "groups", "schedules", "precision", "optimizers"])
def test_a_pages_python_runs(page, own_registry):
    names = {"__name__": "__main__", "of": of}
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    for block in blocks:
        exec(block, names)
    assert blocks
