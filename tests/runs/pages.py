"""Writes runs for a report, and reads what its page shows."""

import rlbuffers as rb

STEPS = "Diagnostics/CumSteps"


def write(folder, params, steps, returns, **more):
    with rb.RunLog(folder, params, tensorboard=False) as log:
        for step, value in zip(steps, returns, strict=True):
            log.write({STEPS: step, "ReturnAverage": value, **more})


def traces(page, kind="mean", plots="#curves .card:first-child .plot"):
    """For each panel, each trace's (x, y) by its name."""
    panels = page.eval_on_selector_all(plots, "all => all.map(p => p.data.map(t => [t.meta, t.name, t.x, t.y]))")
    return [{name: (x, y) for meta, name, x, y in panel if meta == kind} for panel in panels]


def table(page, name):
    return page.eval_on_selector_all(f"#{name} tr", "rows => rows.map(row => [...row.cells].map(c => c.textContent))")


def legend(page):
    return page.locator("#legend button span:nth-child(2)").all_inner_texts()
