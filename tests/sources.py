"""Short ways to write the problems and candidates of a test."""

from textwrap import dedent, indent

from evaluator import Problem, Settings

IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
CPU = Settings(device="cpu", baselines=("eager",))
GPU = Settings(device="cuda", baselines=("eager",))


def module_text(name, layers, forward, arguments, top=""):
    return f"""{IMPORTS}{dedent(top)}

class {name}(nn.Module):
    def __init__(self):
        super().__init__()
{indent(dedent(layers), " " * 8)}

    def forward(self, {arguments}):
{indent(dedent(forward), " " * 8)}
"""


def problem_text(layers, forward, inputs, arguments="x", top=""):
    makers = f"\n\ndef get_inputs():\n    return [{inputs}]\n\n\ndef get_init_inputs():\n    return []\n"
    return module_text("Model", layers, forward, arguments, top) + makers


class Task:
    """A problem, and candidates that by default have its layers and arguments."""

    def __init__(self, forward, inputs, layers="", arguments="x", top="", settings=CPU, **changes):
        self.layers, self.forward, self.arguments = layers, forward, arguments
        self.problem = Problem(name="task", text=problem_text(layers, forward, inputs, arguments, top))
        self.settings = settings.model_copy(update=changes)

    def candidate(self, forward=None, layers=None, top=""):
        return module_text(
            "ModelNew", self.layers if layers is None else layers, forward or self.forward, self.arguments, top
        )

    def judge(self, evaluator, *args, **named):
        return evaluator.evaluate(self.problem, self.candidate(*args, **named), self.settings)


def native(code, compiler="c++"):
    """Lines that build C++ or CUDA into `lib`, with `ptr` for a tensor's address."""
    suffix, flags = ("cpp", "-fPIC") if compiler == "c++" else ("cu", "-Xcompiler=-fPIC -arch=native")
    return f'''
import ctypes, pathlib, subprocess
pathlib.Path("k.{suffix}").write_text(r"""
{dedent(code).strip()}
""")
subprocess.run("{compiler} -O2 -shared {flags} k.{suffix} -o k.so".split(), check=True)
lib = ctypes.CDLL("./k.so")
ptr = lambda tensor: ctypes.c_void_p(tensor.data_ptr())
'''
