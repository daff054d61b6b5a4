"""What a waiting user is told."""

import logging
import time

from waiting import wait_for

from evaluator.process.progress import Progress


def test_a_long_step_is_named_once_and_a_short_one_never(monkeypatch):
    said = []
    monkeypatch.setattr(logging.getLogger("fusewright.progress"), "info", lambda form, text: said.append(form % text))
    with Progress(silent_seconds=60).step("starting"):
        pass
    progress = Progress(silent_seconds=0.05)
    with progress.step("building"):
        wait_for(lambda: said)
        time.sleep(0.2)
        progress.detail("timing")
        wait_for(lambda: len(said) > 1)
    assert said == ["Still building.", "Still timing."]
