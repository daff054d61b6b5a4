"""The report and the leaderboard say no more than the records do."""

import pytest
from playwright.sync_api import expect
from report_pages import PHONE, TASK, bundled_solution, choose, problems, visit, write
from sources import Task

from agent.cli.leaderboard import leaderboard
from agent.llm.replies.summary import summary_of
from agent.store import bundled
from agent.store.events import Judged
from agent.store.leaderboard import Leaderboard
from agent.store.records import Origin
from agent.store.results import summarise
from agent.store.runs import Run
from agent.store.solutions import Solutions
from evaluator.text import digest
from evaluator.verdict import SizeResult, Timing

BLOCK = Task("return x * 2", "torch.rand(rows, width)", top='rows = 8\nwidth = 96\nAXES = {"rows": (1, 64)}').problem
SOURCE = "class ModelNew: ...\n"
CPU = {"device": "cpu"}


def timing(ms):
    return Timing(median_ms=ms, low_ms=0.98 * ms, high_ms=1.02 * ms, calls=50)


def store(workspace, name, ms, overrides=None, text=BLOCK.text, source=SOURCE, **changes):
    """A solution with a made-up time, against an eager mode that takes 1 ms."""
    record = bundled_solution().record
    problem = BLOCK.model_copy(update={"name": name, "text": text}).with_overrides(overrides or {})
    contest = {"problem": name, "problem_sha256": problem.digest, "overrides": problem.overrides}
    verdict = {"timing": timing(ms), "baselines": {"eager": timing(1)}, "backend": "cpp", **changes}
    parts = {"contest": contest, "verdict": verdict, "machine": CPU}
    parts = {key: getattr(record, key).model_copy(update=update) for key, update in parts.items()}
    record = record.model_copy(update=parts | {"source_sha256": digest(source)})
    return Solutions(workspace).add(record, source, problem, [])


@pytest.mark.usefixtures("only_gpu_solutions_bundled")
def test_a_tie_is_neither_a_win_nor_a_loss(page, tmp_path, capsys):
    for name, ms in {"ahead": 0.97, "behind": 1.03, "loses": 1.1, "wins": 0.9}.items():
        store(tmp_path, name, ms)
    rows = Leaderboard(tmp_path).rows(**CPU)
    assert [row["outcomes"]["eager"] for row in rows] == ["tie", "tie", "loss", "win"]
    assert summarise(rows, [])["eager"]["fast_1"] == 0.25
    assert summarise([row | {"protocol": "kernelbench"} for row in rows], [])["eager"]["fast_1"] == 0.5
    leaderboard("ahead", {"workspace": tmp_path}, "table")
    assert "ties with eager" in capsys.readouterr().out

    visit(page, tmp_path, **CPU)
    expect(page.locator(".totals dd")).to_contain_text(["1 of 4", "2 of 4", "1 of 4"])
    page.get_by_label("Outcome").select_option("tie")
    assert problems(page) == ["ahead", "behind"] and page.locator("#ranking .speedup.tie").count() == 2


def test_a_search_never_brings_up_a_runner_up(page, tmp_path):
    store(tmp_path, "loses", 2)
    store(tmp_path, "wins", 0.5)
    store(tmp_path, "wins", 3, backend="torch")
    visit(page, tmp_path, **CPU)
    page.get_by_role("searchbox").fill("slower")
    assert problems(page) == ["loses"]
    page.get_by_label("Runners-up").check()
    expect(page.locator("#ranking tbody tr").last).to_contain_text("runner-up: the best takes 0.5")


def test_a_faster_attempt_that_awaits_storing_is_announced(page, tmp_path):
    solution = store(tmp_path, "block", 0.5)
    run = Run.create(tmp_path, solution.problem(), solution.record.contest, CPU)
    run.propose(1, Origin(author="tester"), {"kernel.py": SOURCE})
    faster = solution.record.verdict.model_copy(update={"timing": timing(0.25)})
    run.emit(Judged(number=1, source_sha256=digest(SOURCE), verdict=faster))
    visit(page, tmp_path, **CPU)
    expect(page.locator("#ranking")).to_contain_text("an attempt of 0.25\xa0ms is not stored yet")
    page.get_by_role("link", name="block").click()
    expect(page.locator("#contest > .notice")).to_contain_text(f"run --resume {run.id}")
    expect(page.locator(".tree a")).to_contain_text("not stored yet")


@pytest.mark.parametrize("source", [SOURCE, f"# \u202e\xa0\f%41\n{SOURCE}"], ids=["plain", "with hidden characters"])
def test_the_copy_button_copies_the_very_source(source, page, tmp_path):
    store(tmp_path, "block", 0.5, source=source)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    visit(page, tmp_path, "block", **CPU)
    page.get_by_role("tab", name="Source").click()
    page.get_by_role("button", name="Copy").click()
    expect(page.locator(".copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == source


def test_a_link_to_what_is_gone_gets_a_notice(page, tmp_path):
    contest = store(tmp_path, "block", 0.5).record.contest
    address = write(tmp_path, **CPU).as_uri()
    for link in (f"block-{contest.key}/cpp-00000000", f"block-{contest.key}/7", "block-00000000"):
        page.goto(f"{address}#{link}")
        expect(page.get_by_role("alert")).to_contain_text("may have replaced it")
    page.get_by_role("link", name="block").click()
    expect(page.locator("#lost")).to_be_hidden()


def test_a_link_to_an_attempt_shows_it_on_a_phone(page, workspace):
    visit(page, workspace, "task", **CPU)
    address = f"{page.url}/3"
    page.goto("about:blank")
    page.set_viewport_size(PHONE)
    page.goto(address)
    expect(page.get_by_role("heading", name="Attempt 3")).to_be_in_viewport()


def test_a_reload_keeps_the_readers_choices(page, workspace):
    visit(page, workspace)
    page.get_by_role("button", name="Dark theme").click()
    page.get_by_role("button", name="vs eager").click()
    page.get_by_role("searchbox").fill("conv")
    page.get_by_label("Backend").select_option("triton")
    page.get_by_label("Runners-up").check()
    before = problems(page)
    page.locator("#ranking tbody a").first.click()
    page.get_by_role("tab", name="Source").click()
    page.reload()
    expect(page.locator(".source")).to_be_visible()
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    assert problems(page) == before and page.locator("[name=runners_up]").is_checked()


def test_an_unjudged_attempt_has_changes_and_its_authors_summary(page, workspace):
    (solution,) = Solutions(workspace).all("task")
    run = Run.create(workspace, TASK.problem, solution.record.contest, CPU)
    reply = f"Hm.</think>It no longer sleeps.\n```python\n{solution.source().replace('0.002', '0')}```\n"
    run.propose(1, Origin(author="tester", parent=solution.record.origin.attempt), {"reply.md": reply})
    visit(page, workspace, "task", **CPU)
    expect(page.get_by_role("tabpanel")).to_contain_text("measured against the reference run in float64")
    changes = choose(page, 5, "Changes")
    expect(changes.locator("ins")).to_have_text(["time.sleep(0)"])
    expect(changes.locator(".summary")).to_have_text("It no longer sleeps.")


@pytest.mark.parametrize(
    "reply",
    [
        'Wider.\n\n"""Tiled."""\nx = 2\n',
        "Wider.\n<<<<<<< SEARCH\nx = 1\n=======\nx = 2\n>>>>>>> REPLACE\n",
        "```\n<<<<<<< SEARCH\nx = 1\n=======\nx = 2\n>>>>>>> REPLACE\n```\nWider.",
    ],
)
def test_a_summary_has_no_code(reply):
    source = '"""Tiled."""\nx = 2\n'
    assert (summary_of(reply, source), summary_of(source, source)) == ("Wider.", "Tiled.")


def test_axes_and_sampled_sizes_are_shown(page, tmp_path):
    sizes = [
        SizeResult(values={"rows": 8}, own_kernels=True, timing=timing(0.5), baselines={"eager": timing(1)}),
        SizeResult(values={"rows": 128}, own_kernels=False, memchecked=True),
    ]
    store(tmp_path, "block", 0.5, {"AXES.rows": "2..128"}, sizes=sizes)
    visit(page, tmp_path, **CPU)
    expect(page.locator("#ranking tbody .detail").nth(1)).to_have_text("rows 2..128")
    expect(page.locator("#ranking")).to_contain_text("library calls at 1 of 2 sizes")
    page.get_by_role("link", name="block").click()
    rows = page.get_by_role("region", name="Sampled sizes").locator("tbody tr")
    expect(rows).to_contain_text(["8 its own kernels 0.5 2.00", "128 library calls"])


@pytest.mark.usefixtures("only_gpu_solutions_bundled")
def test_the_variants_of_a_problem_are_named_and_in_order(page, tmp_path):
    for overrides in ({"width": 1024}, {}, {"width": 192}, {"width": 192, "AXES.rows": "1..9"}):
        store(tmp_path, "block", 0.5, overrides)
    edits = [store(tmp_path, "edited", 0.5, text=f"{BLOCK.text}# {n}\n") for n in range(2)]
    versions = sorted(f"version {solution.record.contest.problem_sha256[:8]}" for solution in edits)
    names = [row["variant"] for row in Leaderboard(tmp_path).rows(**CPU)]
    assert [names[0], *sorted(names[1:3]), *names[3:]] == [
        "(no overrides)", "width=192", "width=192 rows=1..9", "width=1024", *versions
    ]  # fmt: skip
    visit(page, tmp_path, **CPU)
    expect(page.locator("#ranking .variant")).to_have_text(names)


def test_a_name_means_the_bundled_variant_with_the_fewest_overrides(tmp_path, monkeypatch):
    variants = [{"width": 192, "rows": 4}, {"width": 192}, {}, {"width": 384}]
    _, wide, plain, _ = (store(tmp_path, "block", 0.5, overrides).folder for overrides in variants)
    monkeypatch.setattr(bundled, "SOLUTIONS", tmp_path / "solutions")
    board = Leaderboard(tmp_path / "elsewhere")
    assert (board.one("block"), board.one("block", overrides={"width": 192})) == (plain, wide)


@pytest.mark.parametrize(
    ("change", "state"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: path.write_text(SOURCE.replace("...", "0+0")), "edited"),
        (lambda path: path.write_text(SOURCE + "\n", encoding="utf-16", newline="\r\n"), "intact"),
    ],
)
def test_the_leaderboard_marks_a_kernel_that_is_not_the_verified_one(change, state, tmp_path, capsys):
    change(store(tmp_path, "block", 0.5).path)
    assert [row["kernel"] for row in Leaderboard(tmp_path).rows("block")] == [state]
    leaderboard(None, {"workspace": tmp_path}, "table")
    told = capsys.readouterr()
    assert (f"kernel.py {state}" in told.out) == ("submit" in told.err) == (state != "intact")
