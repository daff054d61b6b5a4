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
from agent.report.contents import ReportContents
from agent.report.contests import anchor, outcome
from agent.report.formatting import baseline_name, printable
from agent.report.highlighting import Highlighter
from agent.report.text import breakable, exact_text, figure, size, versus
from agent.store.networks import TITLES
from agent.store.outcomes import outcomes
from agent.store.results import SPEEDUP_CAP, result_line, summarise

_TEMPLATES = Path(__file__).with_name("templates")


def render(contents: ReportContents) -> str:
    environment, contests = _environment(), contents.contests
    style, script = ((_TEMPLATES / name).read_text(encoding="utf-8") for name in ("report.css", "report.js"))
    policy = (
        f"default-src 'none'; style-src '{_hash(style)}'; script-src '{_hash(script)}'; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    bests = [result_line(s.contest, best.verdict, Path()) if (best := s.best) else None for s in contests]
    return environment.get_template("page.html.jinja").render(
        style=Markup(style),
        script=Markup(script),
        policy=Markup(policy),
        contests=contests,
        networks=contents.networks,
        warnings=contents.warnings,
        wanted=contents.wanted,
        totals=Counter(outcome(results.best) for results in contests),
        summary=summarise(bests, ["eager", "compile"]),
        cap=SPEEDUP_CAP,
        date=datetime.now(timezone.utc),
        views=((name, _packed(html)) for name, html in _views(environment, contents)),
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
    environment.filters |= {function.__name__: function for function in (breakable, figure, size, outcome, outcomes)}
    environment.filters |= {"baseline": baseline_name, "exact_text": exact_text, "versus": versus}
    environment.globals |= {"charts": charts, "tree": tree, "highlighter": Highlighter()}
    return environment


def _shown(value: Any) -> Any:
    """Every value that a template prints passes through here."""
    return value if isinstance(value, Markup) else printable(str(value))


def _views(environment: jinja2.Environment, contents: ReportContents) -> Iterator[tuple[str, str]]:
    """Solutions come first, and then the latest attempts, since highlighting runs out in a very large workspace."""
    contest, candidate, problem, network = (
        environment.get_template(f"{name}.html.jinja") for name in ("contest", "candidate", "problem", "network")
    )
    contests = contents.contests
    shown = {results.id for results in contests}
    for record in contents.networks:
        yield f"network:{record.id}", network.render(network=record, titles=TITLES, anchor=anchor, shown=shown)
    for results in contests:
        yield results.id, contest.render(results=results)
        for solution in results.solutions:
            yield solution.id, candidate.render(results=results, candidate=solution)
        yield f"{results.id}/problem", problem.render(results=results)
    attempts = ((results, attempt) for results in contests for attempt in results.attempts)
    for results, attempt in sorted(attempts, key=lambda pair: pair[1].file.path, reverse=True):
        yield attempt.id, candidate.render(results=results, candidate=attempt)


def _packed(html: str) -> Markup:
    return Markup(base64.b64encode(gzip.compress(html.encode(), compresslevel=6, mtime=0)).decode())


def _hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
