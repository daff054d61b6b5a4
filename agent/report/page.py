"""Renders the page. The leaderboard is plain HTML; each other view is packed, and the page unpacks it when asked."""

import base64
import gzip
import hashlib
from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from agent.report import charts, tree
from agent.report.formatting import baseline_name, printable
from agent.report.gathering import Gathering
from agent.report.listings import Listings
from agent.report.standings import anchor, outcome
from agent.report.text import breakable, figure, size
from agent.store.networks import TITLES
from agent.store.results import SPEEDUP_CAP, result_line, summarise

_TEMPLATES = Path(__file__).with_name("templates")


def render(gathering: Gathering) -> str:
    environment, standings = _environment(), gathering.standings
    style, script = ((_TEMPLATES / name).read_text(encoding="utf-8") for name in ("report.css", "report.js"))
    policy = (
        f"default-src 'none'; style-src '{_hash(style)}'; script-src '{_hash(script)}'; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    bests = [result_line(s.contest, best.verdict, Path()) if (best := s.best) else None for s in standings]
    return environment.get_template("page.html.jinja").render(
        style=Markup(style),
        script=Markup(script),
        policy=Markup(policy),
        standings=standings,
        networks=gathering.networks,
        faults=gathering.faults,
        wanted=gathering.wanted,
        outcomes=Counter(outcome(standing.best) for standing in standings),
        summary=summarise(bests, ["eager", "compile"]),
        cap=SPEEDUP_CAP,
        date=datetime.now(timezone.utc),
        views=((name, _packed(html)) for name, html in _views(environment, gathering)),
    )


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        finalize=_shown,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {function.__name__: function for function in (breakable, figure, size, outcome)}
    environment.filters["baseline"] = baseline_name
    environment.globals |= {"charts": charts, "tree": tree, "listings": Listings()}
    return environment


def _shown(value: Any) -> Any:
    """Every value that a template prints passes through here."""
    return value if isinstance(value, Markup) else printable(str(value))


def _views(environment: jinja2.Environment, gathering: Gathering) -> Iterator[tuple[str, str]]:
    """Solutions come first, and then the latest attempts, since highlighting runs out in a very large workspace."""
    contest, candidate, problem, network = (
        environment.get_template(f"{name}.html.jinja") for name in ("contest", "candidate", "problem", "network")
    )
    standings = gathering.standings
    shown = {standing.id for standing in standings}
    for record in gathering.networks:
        yield f"network:{record.id}", network.render(network=record, titles=TITLES, anchor=anchor, shown=shown)
    for standing in standings:
        yield standing.id, contest.render(standing=standing)
        for solution in standing.solutions:
            yield solution.id, candidate.render(standing=standing, candidate=solution)
        yield f"{standing.id}/problem", problem.render(standing=standing)
    attempts = ((standing, attempt) for standing in standings for attempt in standing.attempts)
    for standing, attempt in sorted(attempts, key=lambda pair: pair[1].file.path, reverse=True):
        yield attempt.id, candidate.render(standing=standing, candidate=attempt)


def _packed(html: str) -> Markup:
    return Markup(base64.b64encode(gzip.compress(html.encode(), compresslevel=6, mtime=0)).decode())


def _hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
