"""The report, as the command writes it and as Chromium shows it."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from commands import fusewright
from playwright.sync_api import expect
from report_pages import (
    HOSTILE,
    PHONE,
    SHOWN,
    bundled_solution,
    choose,
    problems,
    visit,
    write,
)

from agent.cli.report import report
from agent.report.highlighting import Highlighter
from agent.store import bundled
from agent.store.events import Judged, Settled
from agent.store.layout import folders_in
from agent.store.leaderboard import Leaderboard
from agent.store.records import Origin
from agent.store.runs import Run, runs_of
from agent.store.solutions import Solutions, load_solution
from evaluator import UsageError
from evaluator.text import digest


def test_the_command_needs_no_torch_and_no_workspace(tmp_path):
    done = fusewright("report", "-o", "new/page.html", "--json", cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1")
    told = json.loads(done.stdout)
    assert (told["solutions"], told["warnings"]) == (len(folders_in(bundled.SOLUTIONS, None)), [])
    assert "only the bundled solutions" in done.stderr and " agent.report\n" in done.stderr
    assert " torch\n" not in done.stderr and [path.name for path in tmp_path.rglob("*")] == ["new", "page.html"]


def all_problems(page):
    while (more := page.get_by_role("button", name="Show more")).is_visible():
        more.click()
    return problems(page)


@pytest.mark.usefixtures("only_gpu_solutions_bundled")
def test_the_leaderboard_sorts_and_filters(page, workspace):
    visit(page, workspace)
    rows = Leaderboard(workspace).rows()
    page.get_by_role("button", name="vs eager").click()
    ranked = [row["problem"] for row in sorted(rows, key=lambda row: -row["speedups"]["eager"])]
    assert all_problems(page) == [*ranked, f"hopeless {SHOWN}"]
    page.get_by_role("button", name="vs eager").click()
    assert all_problems(page) == [*reversed(ranked), f"hopeless {SHOWN}"]

    page.get_by_label("Outcome").select_option("loss")
    assert set(problems(page)) == {row["problem"] for row in rows if "loss" in row["outcomes"].values()} >= {"task"}
    expect(page.locator("#ranking tbody tr").first).to_contain_text("slower than eager")
    page.get_by_label("Outcome").select_option("")

    page.get_by_role("searchbox").fill("CONV2D_relu_hardswish")
    backends = page.locator("#ranking .author .detail")
    expect(backends).to_have_text(["cuda"])
    page.get_by_label("Runners-up").check()
    expect(backends).to_have_text(["triton", "cuda"])
    page.get_by_label("Runners-up").uncheck()
    page.get_by_label("Backend").select_option("triton")
    expect(backends).to_have_text(["triton"])
    expect(page.locator("#ranking tbody tr")).to_contain_text("runner-up: the best takes")
    page.get_by_role("searchbox").fill("no such thing")
    expect(page.get_by_role("status")).to_contain_text("Nothing matches")


def test_a_solution_has_bars_evidence_and_highlighted_source(page, tmp_path):
    solution = bundled_solution()
    record, verdict = solution.record, solution.record.verdict
    visit(page, tmp_path, "conv2d_relu_hardswish", backend="cuda")
    widths = page.locator(".bars rect").evaluate_all("bars => bars.map(bar => bar.getBBox().width)")
    times = [*(timing.median_ms for timing in verdict.baselines.values()), verdict.time_ms, record.floor_ms]
    assert [width / widths[0] for width in widths] == pytest.approx([ms / times[0] for ms in times], rel=0.01)

    evidence = page.get_by_role("tabpanel").inner_text()
    facts = [record.origin.author, *record.machine.versions.values(), *(trial.name for trial in verdict.trials)]
    assert all(fact in evidence for fact in [*facts, f"{verdict.trials[0].error:.1e}"])
    page.get_by_role("tab", name="Source").click()
    assert page.locator(".source").text_content() == solution.source()
    assert {"import", "__global__"} <= set(page.locator(".source i").all_text_contents())


def test_the_tree_spans_runs_and_shows_each_verdict_and_diff(page, workspace):
    visit(page, workspace, "task")
    rows = page.locator(".tree a")
    expect(rows).to_contain_text(["crashed", "from #1", "from #2", "no code"])
    assert [row.locator(".rail").count() for row in rows.all()] == [0, 1, 2, 2]
    first, slower = (dot.bounding_box() for dot in page.locator("circle.ours").all())
    assert slower["x"] > first["x"] and slower["y"] < first["y"] and page.locator("circle.failed").count() == 2

    changes = choose(page, 3, "Changes")
    expect(changes.locator("del")).to_have_text(["time.sleep(0.002)"])
    expect(changes.locator("ins")).to_have_text(["time.sleep(0.008)"])
    expect(choose(page, 3, "Evidence")).to_contain_text("not faster than")
    expect(choose(page, 4, "Changes")).to_contain_text("no source to compare")
    expect(choose(page, 4, "Reply")).to_contain_text("I give up.")
    page.reload()
    expect(page.locator("#candidate h2")).to_have_text("Attempt 4")


def test_hostile_text_stays_text_and_fits_a_phone(page, workspace):
    def shows_it(part):
        expect(part).to_contain_text(SHOWN)
        assert page.locator("img").count() == 0 and not re.search("[\u202e\x1b]", page.content())
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"] and page.title() != "run"

    page.set_viewport_size(PHONE)
    visit(page, workspace)
    shows_it(page.locator("#ranking"))
    page.get_by_role("link", name="hopeless").click()
    shows_it(page.locator("#contest h1"))
    expect(page.locator(".charts")).to_contain_text("Nothing was verified")
    shows_it(choose(page, 1, "Reply"))
    page.get_by_role("link", name="Leaderboard").click()
    page.get_by_role("link", name="task").click()
    shows_it(choose(page, 1, "Evidence").locator(".reason"))
    for tab in ("Evidence", "Changes", "Source"):
        shows_it(choose(page, 2, tab))


def test_the_policy_stops_markup_that_gets_in(browser, tmp_path):
    (tmp_path / "extra.css").write_text("body { display: none }")
    page = browser.new_page()
    visit(page, tmp_path, device="cpu")
    page.evaluate("""() => {
        window.stopped = new Set();
        document.addEventListener("securitypolicyviolation", (event) => stopped.add(event.effectiveDirective));
        document.body.innerHTML = '<link rel=stylesheet href=extra.css><img src=extra.css onerror="window.ran = 1">';
    }""")
    page.wait_for_function("() => stopped.size == 3")
    assert page.evaluate("[...stopped].sort()") == ["img-src", "script-src-attr", "style-src-elem"]
    assert page.evaluate("window.ran") is None


def test_the_keyboard_and_both_themes(page, workspace):
    def brightness():
        return sum(map(int, re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))))

    visit(page, workspace)
    assert brightness() > 700
    page.emulate_media(color_scheme="dark")
    expect(page.get_by_role("button", name="Dark theme")).to_have_attribute("aria-pressed", "true")
    assert brightness() < 100
    page.get_by_role("button", name="Dark theme").press("Enter")
    assert brightness() > 700

    page.get_by_role("link", name="task").press("Enter")
    expect(page.locator("#candidate h2")).to_contain_text("solution")
    for key in ("Tab", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator("#candidate h2")).to_have_text("Attempt 2")
    for key in ("Tab", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("ins").first).to_be_visible()
    page.go_back()
    expect(page.get_by_role("link", name="task")).to_be_focused()


def test_what_is_lost_is_said_and_the_rest_shows(page, workspace):
    first, *_, last = (run.folder for run in runs_of(workspace) if run.header.contest.problem == "task")
    shutil.rmtree(first)
    (last / "001" / "kernel.py").unlink()
    next(workspace.glob("solutions/*/*/*/record.json")).write_text("{")
    visit(page, workspace)
    expect(page.locator("details.notice li")).to_contain_text(["record.json is damaged", "Can't read"])
    expect(page.locator("#ranking tr", has_text="task")).to_contain_text("not in the store")
    page.get_by_role("link", name="task").click()
    expect(choose(page, 1, "Changes")).to_contain_text("is not among this workspace's runs")
    expect(choose(page, 2, "Source")).to_contain_text("Can't read")


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("solutions/*/*/*/kernel.py", lambda path: path.write_text("edited"), "has changed"),
        ("solutions/*/*/*/problem.py", Path.unlink, "Can't read"),
        ("runs/*/settings.json", lambda path: path.write_text("[]"), "is damaged"),
        ("runs/*/settings.json", Path.unlink, "Can't read"),
        ("runs/*/events.jsonl", lambda path: path.write_bytes(b"\xff\0"), "lacks"),
        ("runs/*/events.jsonl", lambda path: (path.unlink(), path.mkdir()), "Is a directory"),
    ],
)
def test_damage_gets_one_warning_and_is_left_as_it_is(pattern, damage, message, workspace, capsys):
    def files():
        return {path: path.read_bytes() for path in workspace.glob("*/**/*") if path.is_file()}

    damage(next(workspace.glob(pattern)))
    before = files()
    html = write(workspace, device="cpu").read_text()
    told = capsys.readouterr()
    (warning,) = json.loads(told.out)["warnings"]
    assert message in warning and warning in told.err and "1 file could not be used" in html and files() == before


@pytest.mark.parametrize(
    ("given", "contests", "attempts"),
    [
        ({"device": "cpu"}, 2, 5),
        ({"device": "cpu", "backend": "cuda"}, 0, 0),
        ({"protocol": "kernelbench"}, 0, 0),
        ({"set": ["size=3"]}, 0, 0),
    ],
)
@pytest.mark.usefixtures("only_gpu_solutions_bundled")
def test_typed_options_narrow_the_page(given, contests, attempts, workspace, capsys):
    html = write(workspace, **given).read_text()
    told = json.loads(capsys.readouterr().out)
    assert (told["contests"], told["attempts"]) == (contests, attempts)
    assert ("No stored solution or run matches" in html) == (not contests)


@pytest.mark.parametrize(("name", "message"), [(".", "is not a file"), ("kept/deep/page.html", "Not a directory")])
def test_an_output_that_cannot_be_written(name, message, tmp_path):
    (tmp_path / "kept").write_text("kept")
    with pytest.raises(UsageError, match=message):
        report(tmp_path / name, {"workspace": tmp_path, "device": "cpu"}, as_json=False)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_a_launch_bound_time_is_marked(page, tmp_path):
    solution = bundled_solution()
    verdict = solution.record.verdict
    slow_host = verdict.model_copy(update={"timing": verdict.timing.model_copy(update={"launch_ms": verdict.time_ms})})
    contest = solution.record.contest.model_copy(update={"problem": "slow_host"})
    record = solution.record.model_copy(update={"contest": contest, "verdict": slow_host})
    Solutions(tmp_path).add(record, solution.source(), solution.problem(), [])
    visit(page, tmp_path, backend="cuda")
    expect(page.locator("#ranking tr", has_text="slow_host").locator(".launch")).to_have_count(1)
    page.get_by_role("link", name="slow_host").click()
    expect(page.locator(".bars .number", has_text="†")).to_have_text([f"{verdict.time_ms:.4g} ms†"])


def test_a_faster_attempt_that_was_not_stored_is_explained(page, workspace):
    (solution,) = (load_solution(folder) for folder in folders_in(workspace / "solutions", None))
    record, source = solution.record, solution.source()
    timing = record.verdict.timing.model_copy(update={"median_ms": solution.time_ms / 2})
    verdict = record.verdict.model_copy(update={"timing": timing})
    run = Run.create(workspace, solution.problem(), record.contest, {"device": "cpu"})
    number = run.propose(1, Origin(author="lucky"), {"kernel.py": source}).number
    run.emit(Judged(number=number, source_sha256=digest(source), verdict=verdict))
    run.emit(Settled(number=number, verdict=verdict, remark="within the noise"))
    visit(page, workspace, "task", device="cpu")
    page.locator(".footnote", has_text="did not replace it").get_by_role("link").click()
    expect(page.get_by_role("tabpanel")).to_contain_text("within the noise")


@pytest.mark.usefixtures("only_gpu_solutions_bundled")
def test_a_large_workspace(page, workspace, monkeypatch):
    """More rows than are shown at once, and a line of descent that is deeper than Python's stack."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    (solution,) = (load_solution(folder) for folder in folders_in(workspace / "solutions", None))
    record, source, problem = solution.record, solution.source(), solution.problem()
    for number in range(150):
        contest = record.contest.model_copy(update={"problem": f"copy_{number}"})
        Solutions(workspace).add(record.model_copy(update={"contest": contest}), source, problem, [])
    run, parent = Run.create(workspace, problem, contest, {"device": "cpu"}), None
    for turn in range(1100):
        attempt = run.propose(turn, Origin(author="tester", parent=parent), {"kernel.py": source})
        run.emit(Judged(number=attempt.number, source_sha256=digest(source), verdict=record.verdict))
        parent = attempt.id
    run.propose(turn, Origin(author="tester", parent=f"{run.id}/1101"), {"reply.md": "Its own parent, and not judged."})

    visit(page, workspace, device="cpu")
    assert problems(page) == [f"copy_{number}" for number in range(100)]
    page.get_by_role("button", name="Show more").click()
    page.get_by_role("link", name="copy_149").click()
    expect(page.locator(".tree a")).to_have_count(1101)
    expect(page.locator(".tree a").last).to_contain_text("not judged")
    page.locator("nav [aria-current=true]").press("End")
    expect(page.locator("#candidate h2")).to_have_text("The reference")


@pytest.mark.parametrize("padding", ["", "x" * 2000, "\n" * 200_000], ids=["highlighted", "wide", "long"])
def test_a_listing_keeps_every_character(padding):
    source = f"\n\nA = r'''\n#include <a.h>\n/* open\n\n'''\nB = f\"\"\"{{1}} é\"\"\"\t# {HOSTILE}\n{padding}'''\n"
    listing = Highlighter().listing(source)
    assert re.sub(r"</?(i|span)\b[^>]*>", "", listing).count("<") == 0 and ("<i " in listing) == (not padding)
    assert type(listing)(re.sub("<[^>]*>", "", listing)).unescape() == source.replace(HOSTILE, SHOWN)
