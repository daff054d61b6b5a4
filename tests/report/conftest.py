import shutil

import pytest
from playwright.sync_api import sync_playwright
from report_pages import HOPELESS, HOSTILE, OFFLINE, SHOWN, TASK, napping

from agent.options import load_options
from agent.search import manual
from agent.search.session import Session
from agent.store import bundled
from agent.store.layout import folders_in
from agent.store.solutions import load_solution


@pytest.fixture(scope="session")
def searched(evaluator, tmp_path_factory):
    """A crash, its repair, and two answers to that, in three runs. Another problem has only a reply without code."""
    workspace = tmp_path_factory.mktemp("searched")
    options = load_options({"workspace": workspace, "device": "cpu", "baselines": "eager", "author": HOSTILE})
    for problem, replies in [
        (TASK.problem, [TASK.candidate(f"raise ValueError({SHOWN!r})")]),
        (TASK.problem, [napping(0.002)]),
        (TASK.problem, [napping(0.008), "I give up."]),
        (HOPELESS, [HOSTILE + "x" * 500]),
    ]:
        manual.submit(Session(evaluator, problem, options), replies, lambda *_: None)
    return workspace


@pytest.fixture
def workspace(searched, tmp_path):
    return shutil.copytree(searched, tmp_path / "workspace")


@pytest.fixture
def only_gpu_solutions_bundled(tmp_path_factory, monkeypatch):
    """A run in a checkout stores its kernels among the bundled ones, as the README's first command does."""
    copy = shutil.copytree(bundled.SOLUTIONS, tmp_path_factory.mktemp("bundled") / "solutions", symlinks=True)
    for folder in folders_in(copy, None):
        if load_solution(folder).record.machine.device == "cpu":
            shutil.rmtree(folder)
    monkeypatch.setattr(bundled, "SOLUTIONS", copy)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("no Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def page(browser):
    """It fails its test on any error or breach of the page's policy, and on any request but for the page itself."""
    page, complaints = browser.new_page(), []
    page.on("pageerror", complaints.append)
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or complaints.append(request.url))
    yield page
    page.close()
    assert not complaints
