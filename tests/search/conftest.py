import threading

import pytest
from model_server import TASK, ModelServer


@pytest.fixture
def server():
    with ModelServer() as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.closing.set()
        running.shutdown()


@pytest.fixture
def problem_file(tmp_path):
    path = tmp_path / "task.py"
    path.write_text(TASK.problem.text)
    return path
