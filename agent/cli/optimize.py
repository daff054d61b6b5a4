"""`optimize`, for a problem file that holds a whole network."""

from pathlib import Path
from typing import Any

from agent.options import load_options
from agent.report.console import say, say_json, tell
from agent.search.venues import open_venue
from agent.store import catalogue
from evaluator import UsageError


def optimize(name: str, output: Path | None, max_parts: int, given: dict[str, Any], as_json: bool) -> int:
    """Exits 0 if any kernel is used, and else 1."""
    if max_parts < 1:
        raise UsageError(f"--max-parts {max_parts}: it must be at least 1.")
    listed = catalogue.load(name, load_options(given).workspace)
    options = load_options({"mode": "eval", **listed.defaults, **given, "hide_values": True})
    if options.protocol != "strict":
        raise UsageError("optimize takes only --protocol strict, since its kernels go into your model.")
    if output and listed.problem.folder and output.resolve() == listed.problem.folder / f"{listed.problem.name}.py":
        raise UsageError(f"-o {output} would overwrite the problem. Choose another file.")
    problem = listed.problem.with_overrides(options.overrides)

    from agent.model import optimizing
    from agent.model.problem_files import subject_of
    from agent.model.progress import Progress

    progress = Progress(tell, options.max_minutes)
    with open_venue(options.model_copy(update={"ray": None})) as here:  # the whole network runs in this process
        settings = here.resolve(options.settings)
    # The overrides are the network's, and mean nothing to its regions.
    options = options.model_copy(update={"device": settings.device, "overrides": {}})
    try:
        result = optimizing.optimize(subject_of(problem, settings.on_one_device()), options, max_parts, progress)
    except KeyboardInterrupt:
        tell("The results so far are kept. The same command carries on from them.")
        raise
    record = result._record
    assert record
    if as_json:
        more = {"speedups": result.speedups, "path": str(record.path_in(options.workspace))}
        say_json(record.model_dump(mode="json") | more | {"output": output and str(output)})
    else:
        say(str(result))
    if output:
        result.save(output)
        tell(f"Wrote {output}. Its patch(model) puts the kernels into your module.")
    return 0 if any(part.swapped for part in result.parts) else 1
