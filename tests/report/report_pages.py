"""What the report's tests share: a problem, and ways to write the page and move through it."""

from playwright.sync_api import expect
from sources import Task

from agent.cli.report import report
from agent.store import bundled
from agent.store.leaderboard import Leaderboard
from agent.store.solutions import load_solution

HOSTILE = """</script><img src=x onerror="document.title='run'">{{ 7 * 7 }}&lt;\u202e\x1b[31m"""
SHOWN = HOSTILE.replace("\u202e", r"\u202e").replace("\x1b", r"\x1b")
TASK = Task("return torch.relu(x) * 2", "torch.rand(8, 33)")
HOPELESS = TASK.problem.model_copy(update={"name": f"hopeless {HOSTILE}"})
PHONE = {"width": 390, "height": 800}
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def napping(seconds):
    return TASK.candidate(f"time.sleep({seconds})\nreturn x.clamp_min(0) * 2", top=f"import time  # {HOSTILE}")


def write(workspace, **given):
    output = workspace / "report.html"
    assert report(output, {"workspace": workspace, **given}, as_json=True) == 0
    return output


def visit(page, workspace, problem=None, **given):
    page.goto(write(workspace, **given).as_uri())
    if problem:
        page.get_by_role("link", name=problem).click()
        page.wait_for_selector("#candidate h2")


def choose(page, number, tab):
    page.locator(f".tree a[href$='/{number}']").click()
    expect(page.locator("#candidate h2")).to_have_text(f"Attempt {number}")
    page.get_by_role("tab", name=tab).click()
    return page.get_by_role("tabpanel")


def problems(page):
    return page.locator("#ranking tbody a").all_text_contents()


def bundled_solution():
    return load_solution(Leaderboard(bundled.SOLUTIONS.parent).one("conv2d_relu_hardswish", backend="cuda"))
