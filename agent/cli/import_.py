"""`import`: write a problem from another project's definition."""

import shlex
from pathlib import Path

from agent.interop.definitions.conversion import convert
from agent.interop.definitions.schema import read_definition, read_workloads
from agent.report.console import say, say_json, tell
from agent.store.files import write_output
from evaluator import UsageError
from evaluator.source.axes import describe_axes


def import_definition(file: Path, output: Path, workloads: Path | None, as_json: bool) -> int:
    file, workloads = file.expanduser(), workloads and workloads.expanduser()
    if output.expanduser().resolve() in [path.resolve() for path in (file, workloads) if path]:
        raise UsageError(f"-o {output} would overwrite what is being imported. Choose another file.")
    definition = read_definition(file)
    converted = convert(definition, read_workloads(workloads, definition) if workloads else [])
    write_output(output, converted.text)
    if as_json:
        say_json({"definition": definition.name, "path": str(output), "axes": converted.axes, "notes": converted.notes})
        return 0
    for note in converted.notes:
        tell(note)
    origin = "from the workloads" if workloads else "guessed, for want of --workloads"
    ranges = f" Its ranges are {origin}: {describe_axes(converted.axes)}." if converted.axes else ""
    say(f"Wrote {output}.{ranges}\nNext: fusewright run {shlex.quote(str(output))} --precision native")
    return 0
