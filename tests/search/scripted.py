"""A model and a venue that follow a script in this process, so that the policy is tested without timing anything."""

import ast
import re

from model_server import TASK

from agent.llm.proposers.base import Reply
from agent.options import Options
from agent.search.budget import Budget
from agent.search.loop import Search
from agent.search.session import Session
from evaluator import Venue, Verdict
from evaluator.facts import Cost, Description, Isolation, Machine, TensorInfo

BASELINE_MS = 10


def timing(ms, **more):
    return {"median_ms": ms, "low_ms": 0.999 * ms, "high_ms": 1.001 * ms, "calls": 9, **more}


def kernel(ms, name="", **fields):
    """A source that states its own verdict. Without a time it is incorrect."""
    return f"# {name}\nMS = {ms}\nFIELDS = {fields!r}\n\n\nclass ModelNew:\n    pass\n"


def gpu(architecture="sm_90", **versions):
    versions = {"triton": "3.6.0", "nvcc": "12.8"} | versions
    return Machine(
        device="cuda:0",
        name=f"GPU {architecture}",
        architecture=architecture,
        cores=100,
        memory_bytes=2**35,
        versions={name: version for name, version in versions.items() if version},
        isolation=Isolation(level="full", means=[]),
    )


class ScriptedVenue(Venue):
    def __init__(self, machine=None, dtype="float32", **described):
        tensors = [TensorInfo(shape=[16, 64], stride=[64, 1], dtype=dtype)]
        plain = {"cost": Cost(read_bytes=4096, output_bytes=4096), "memory_floor_ms": 0.01, "compute_floor_ms": 0}
        self.description = Description(
            init_arguments=[], inputs=tensors, outputs=tensors, weights={}, **plain | described
        )
        self._machine = machine or gpu()

    def machine(self, device="auto"):
        return self._machine

    def describe(self, problem, settings):
        return self.description

    def evaluate(self, problem, source, settings, stock_build=False):
        ms, fields = (ast.literal_eval(re.search(f"{name} = (.*)", source)[1]) for name in ("MS", "FIELDS"))
        if ms is None:
            return Verdict(status="incorrect", reason="Output 0 is 0.1234 at [0].")
        plain = {"backend": "triton", "timing": timing(ms), "baselines": {"eager": timing(BASELINE_MS)}}
        return Verdict(status="verified", **plain | fields)

    def memcheck(self, problem, source, settings, verdict):
        return verdict

    def counters(self, problem, source, settings):
        return {}

    def run_job(self, entry, **arguments):
        raise AssertionError(f"{entry} was not expected to run")

    def close(self):
        pass


class ScriptedModel:
    author = "script"

    def __init__(self, replies):
        self.replies, self.prompts = list(replies), []

    def propose(self, prompt, progress, tools=()):
        self.prompts.append(prompt)
        return Reply(text=self.replies.pop(0))


def session_in(workspace, venue=None, problem=TASK.problem, **options):
    options = Options(workspace=workspace, **{"fuser": False, "width": 1, "baselines": ["eager"]} | options)
    return Session(venue or ScriptedVenue(), problem, options, resize=False)


def search(workspace, *replies, **options):
    """The run, the prompts, and why it stopped."""
    session = session_in(workspace, **{"turns": len(replies), "plateau": 99} | options)
    run, model = session.start_run(lambda *_: None), ScriptedModel(replies)
    reason = Search(session, run, model, Budget(session.options)).carry_out()
    return run, model.prompts, reason
