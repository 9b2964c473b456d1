"""Run this file to write the table into the docs."""

import re

import pytest

from hsgate.hindsight.routes import BANK, ROUTES, RULES, TOOLS, Action, Handling, find_target
from testkit.processes import ROOT

PAGE, MARK = ROOT / "docs/clients.md", "<!-- table -->\n"


def table():
    lines = ["| Handling | Uses the model | REST routes | MCP tools |", "|---|---|---|---|"]
    routes = {name.replace(BANK, "~"): route for name, route in ROUTES.items() if route.action is not Action.MONITORING}
    for handling in Handling:
        for model in (True, False):
            if handling is Handling.FORWARDED and not model:
                continue
            cells = [
                ", ".join(
                    f"`{name}`"
                    for name, e in entries.items()
                    if (RULES[e.action].handling, bool(e.model)) == (handling, model)
                )
                for entries in (routes, TOOLS)
            ]
            lines += [f"| {handling.capitalize()} | {'yes' if model else 'no'} | {' | '.join(cells)} |"] * any(cells)
    return "\n".join(lines) + "\n\n</details>\n"


def test_the_docs_show_the_table():
    assert PAGE.read_text().partition(MARK)[2] == table()


@pytest.mark.parametrize("prefix", ["", "/api"])
def test_no_route_is_shadowed_by_another(prefix):
    def template_found(method, template):
        path = re.sub(r"\{\w+\}", "x", template.replace("{document_id}", "a/b%20c"))
        return find_target(method.encode(), f"{prefix}{path}?q=1".encode()).template

    routes = [name.split() for name in ROUTES if BANK in name]
    assert [template_found(*route) for route in routes] == [template for _, template in routes]


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + table())
