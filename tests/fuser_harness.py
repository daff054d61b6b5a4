"""Compiles a problem's text in this process, and compares each program with eager mode in float64."""

import copy
import importlib.util
import itertools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from agent.fuser.compiler import compile_model
from evaluator import Settings
from evaluator.device.policy import HALF_TYPES

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_numbers = itertools.count()


def load(source, folder):
    path = folder / f"module_{next(_numbers)}.py"
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def prepare(source, folder, language, training=True, precision="tf32"):
    """The model, with weights away from their defaults, its inputs, and its programs."""
    device = TRITON_DEVICE if language == "triton" else "cpu"
    problem = load(source, folder)
    torch.manual_seed(0)
    arguments = problem.get_init_inputs()
    half = HALF_TYPES.get(precision)
    model = problem.Model(*arguments).to(device, half).train(training)
    inputs = tree_map_only(
        torch.Tensor, lambda x: x.to(device, half if x.is_floating_point() else None), problem.get_inputs()
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.5 if parameter.squeeze().ndim <= 1 else 0)
        settings = Settings(device=device, precision=precision if language == "triton" else "fp32")
        return model, arguments, inputs, compile_model(model, source, arguments, inputs, settings, language)


def instantiate(program, model, arguments, folder, tiles=None):
    fused = load(program.source(tiles), folder).ModelNew(*arguments)
    fused.to(tree_leaves(program.example.inputs)[0].device)
    fused.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    return fused.train(model.training)


def fused_module(source, folder, language="triton", **options):
    """The most fused program's module, and its inputs. `original` is its reference."""
    model, arguments, inputs, programs = prepare(source, folder, language, **options)
    fused = instantiate(programs[0], model, arguments, folder)
    with torch.no_grad():
        assert fused._as_traced and fused._fits(inputs)
    return fused, inputs


def original(fused, *inputs):
    return super(type(fused), fused).forward(*inputs)


def _with_floats(change, inputs):
    return tree_map_only(torch.Tensor, lambda x: change(x) if x.is_floating_point() else x, inputs)


@torch.no_grad()
def check(source, folder, language, training=True, scale=1.0, choose=lambda configs: configs[0], precision="tf32"):
    model, arguments, inputs, programs = prepare(source, folder, language, training, precision)
    inputs = _with_floats(lambda x: x * scale, inputs)
    exact = copy.deepcopy(model).double()
    truth = exact(*_with_floats(torch.Tensor.double, inputs))
    for program in programs:
        tiles = {kernel.name: choose(kernel.configs) for kernel in program.schedule.kernels}
        fused = instantiate(program, model, arguments, folder, tiles)
        assert fused._as_traced and fused._fits(inputs)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            got = fused(*copy.deepcopy(inputs))
        tolerance = 2e-5 if program.approach in ("fused tail", "split products") else 3e-3  # else fp16 operands
        tolerance = {"fp16": 4e-3, "bf16": 3e-2}.get(precision, tolerance)
        pairs = zip(tree_leaves((got, list(fused.buffers()))), tree_leaves((truth, list(exact.buffers()))), strict=True)
        for ours, theirs in pairs:
            assert ours.shape == theirs.shape
            size = float(theirs.double().nan_to_num(0, 0, 0).abs().max())
            torch.testing.assert_close(
                ours.double(),
                theirs.double(),
                rtol=0,
                atol=tolerance * size + 1e-6 * min(1, scale),
                equal_nan=True,
                msg=lambda text, program=program: f"{program.approach}: {text}",
            )
    return programs
