"""What a range of sizes means to the store, and when the floor ends a search."""

from types import SimpleNamespace

import pytest
from sources import Task, native

from agent.options import Options, load_options
from agent.report.formatting import size_lines
from agent.search import manual
from agent.search.budget import no_more_to_gain
from agent.search.session import Session
from agent.store.results import result_line
from evaluator.source.axes import axes_of

SLOW = Task("time.sleep(0.008)\nreturn x.clone()", "torch.rand(rows, 8)", top="import time\nrows = 4")
COPY = "import time" + native(
    '#include <cstring>\nextern "C" void copy(void* to, void* x, int n) { memcpy(to, x, n); }'
)
EVERYWHERE = "lib.copy(ptr(out := torch.empty(x.shape)), ptr(x := x.contiguous()), x.nbytes)\nreturn out"


def test_a_kernel_for_the_whole_range_displaces_a_faster_one_that_falls_back(evaluator, tmp_path):
    options = load_options({"workspace": tmp_path, "device": "cpu", "baselines": "eager", "axis": ["rows=3..5"]})
    session = Session(evaluator, SLOW.problem.with_overrides(options.overrides), options)
    one_size = SLOW.candidate(f"if len(x) != 4:\n    return x.clone()\n{EVERYWHERE}", top=COPY)
    all_sizes = SLOW.candidate(f"time.sleep(0.001)\n{EVERYWHERE}", top=COPY)
    manual.submit(session, [one_size, all_sizes], lambda *_: None)

    (solution,) = session.stored()
    assert solution.source() == all_sizes and axes_of(solution.problem().source) == {"rows": (3, 5)}
    verdict = solution.record.verdict
    sizes = result_line(session.contest, verdict, solution.path)["sizes"]
    assert [(size["values"]["rows"], size["own_kernels"]) for size in sizes] == [(4, True), (3, True), (5, True)]
    assert size_lines(verdict)[1].startswith("rows=3: own kernels, ") and sizes[1]["speedups"].keys() == {"eager"}


@pytest.mark.parametrize(("time_ms", "stops"), [(0.89, False), (0.91, True), (1.09, True), (1.11, False)])
def test_a_search_stops_only_near_a_floor_that_holds(time_ms, stops):
    run = SimpleNamespace(attempts=[SimpleNamespace(time_ms=time_ms, turn=1, verdict=None)])
    assert bool(no_more_to_gain(run, 1, 1.0, Options())) == stops
