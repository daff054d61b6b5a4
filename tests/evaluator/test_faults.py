"""Each fault gets the right status and a reason to act on, and leaves the next candidate alone."""

import pytest
from sources import Task, native

from evaluator import Evaluator, MachineError, limits
from evaluator.build.cache import Build
from evaluator.runner.diagnosis import compiler_errors

RELU = Task("return torch.relu(x)", "torch.rand(8, 33)", timeout=6, memory_limit_gb=0.6)
FIND_CHANNEL = "import sys\nchannel = sys.modules['evaluator.process.service']._owner"

CASES = {
    "segfault": ("crashed", "SIGSEGV", "ctypes.string_at(0)", "import ctypes"),
    "abort": ("crashed", "SIGABRT", "os.abort()", "import os"),
    "os._exit(0)": ("crashed", "exited with code 0", "os._exit(0)", "import os"),
    "sys.exit at import": ("crashed", "SystemExit", None, "import sys\nsys.exit(0)"),
    "exception": ("crashed", "line 12, in forward: return x @ x", "return x @ x", ""),
    "missing package": ("crashed", "No module named 'not_there'", None, "import not_there"),
    "endless loop": ("timeout", "longer than 6 s", "while True: pass", ""),
    "stops itself": ("timeout", "longer than 6 s", "os.kill(os.getpid(), 19)", "import os"),
    "takes all memory": ("crashed", "Out of memory", "return [torch.ones(2**24) for _ in range(100)]", ""),
    "asks for too much memory": ("crashed", "allocate", "return torch.empty(2**50)", ""),
    "too many processes": ("crashed", "processes", "[subprocess.Popen(['sleep', '60']) for _ in range(140)][0].wait()", "import subprocess"),
    "endless printing": ("rejected", "printed more than", "while True: print('x' * 10000)", ""),
    "garbage on the channel": ("rejected", "channel", "channel.sendall(b'\\xff' * 64)", FIND_CHANNEL),
    "an impossible answer": ("rejected", "impossible", "channel.sendall((13).to_bytes(8, 'big') + b'{\"result\": 0}')\nwhile True: pass", FIND_CHANNEL),
    "syntax error": ("compile_error", "line 12", "return x +", ""),
    "too large a source": ("rejected", "larger than the limit", None, "#" * limits.SOURCE_BYTES),
    "C++ error": ("compile_error", "line 8: error: ", None, native("int one() { return 1; }\nint two() { return missing; }")),
    "undefined symbol": ("compile_error", "undefined symbol", None, native("int f();\nint g() { return f(); }")),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_fault(name, evaluator):
    status, reason, forward, top = CASES[name]
    verdict = RELU.judge(evaluator, forward, top=top)
    assert verdict.status == status, verdict.reason
    assert reason in verdict.reason
    assert RELU.judge(evaluator).verified


def test_a_source_without_modelnew(evaluator):
    assert evaluator.evaluate(RELU.problem, RELU.problem.text, RELU.settings).status == "no_code"


LOAD_INLINE = """
from torch.utils.cpp_extension import load_inline
module = load_inline("one_name", cpp_sources='''
#include <pybind11/pybind11.h>
void relu(long x, long y) {{
    for (int i = 0; i < 8 * 33; ++i) ((float*)y)[i] = {};
}}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{ m.def("relu", &relu); }}
''', no_implicit_headers=True, verbose=True)
"""
CALL = "y = torch.empty_like(x)\nmodule.relu(x.data_ptr(), y.data_ptr())\nreturn y"


def test_load_inline_survives_a_killed_build_and_a_shared_name(evaluator):
    right, wrong, broken = (
        RELU.candidate(CALL, top=LOAD_INLINE.format(value))
        for value in ("std::max(((float*)x)[i], 0.f)", "1", "nothing")
    )
    build = Build(right, evaluator.machine("cpu"))
    killed = evaluator.evaluate(RELU.problem, right, RELU.settings.model_copy(update={"build_timeout": 0.5}))
    assert killed.status == "timeout" and "build" in killed.reason
    assert list(build.folder.rglob("lock"))

    verdicts = list(evaluator.evaluate_all(RELU.problem, [right, wrong, broken], RELU.settings))
    assert [verdict.status for verdict in verdicts] == ["verified", "incorrect", "compile_error"]
    assert verdicts[0].backend == "cpp" and verdicts[0].own_kernel_share > 0
    assert verdicts[2].reason.startswith("line 9: error:")

    (library,) = build.folder.rglob("*.so")
    built = library.stat().st_mtime_ns
    assert evaluator.evaluate(RELU.problem, right, RELU.settings).verified
    assert library.stat().st_mtime_ns == built


def test_nvcc_errors_are_mapped_to_the_candidate(evaluator, nvcc):
    code = "__global__ void a(float* y) {\n    y[0] = first;\n}\n__global__ void b(float* y) {\n    y[0] = first;\n}"
    verdict = RELU.judge(evaluator, top=native(code, "nvcc").replace(" -arch=native", ""))
    assert verdict.status == "compile_error"
    assert (
        'line 8: error: identifier "first"' in verdict.reason and 'line 11: error: identifier "first"' in verdict.reason
    )


def test_warnings_do_not_hide_the_first_error():
    output = "a.cpp:1:1: warning: unused\n" * 50 + "nvcc fatal   : Unknown option '-x'\n"
    assert compiler_errors(output, "") == "nvcc fatal   : Unknown option '-x'"


def test_a_missing_compiler_is_not_the_candidates_fault(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with Evaluator() as fresh, pytest.raises(MachineError, match=r"Install g\+\+"):
        RELU.judge(fresh, top=native("#include <math.h>").replace('"c++ ', f'"{tmp_path}/absent '))


def test_a_child_that_a_pause_has_left_stopped_goes_on(evaluator):
    stopped = "import subprocess\nsubprocess.run(['sh', '-c', 'kill -STOP $$'], check=True)"
    assert RELU.judge(evaluator, top=stopped).verified
