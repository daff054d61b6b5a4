"""In the library, one source serves many records. It is stored once, and each record's kernel.py is a link to it.

A user's workspace keeps copies, so that any one of its folders can be moved elsewhere.
"""

import os
from collections import defaultdict
from pathlib import Path

from agent.store.files import write_text
from agent.store.layout import folders_in, read_stored
from evaluator.text import digest

SHARED = "kernels"


def share_sources(root: Path) -> None:
    """Links the records under `root` whose sources are the same, and removes the sources that none links to."""
    users: dict[str, list[Path]] = defaultdict(list)
    for folder in sorted(folders_in(root, None)):
        users[read_stored(folder, "kernel.py").decode()].append(folder / "kernel.py")
    for source, paths in users.items():
        if len(paths) > 1:
            shared = root / SHARED / f"{paths[0].parents[2].name}-{digest(source)[:8]}.py"
            write_text(shared, source)
            for path in paths:
                path.unlink()
                path.symlink_to(os.path.relpath(shared, path.parent))
    linked = {path.resolve() for paths in users.values() for path in paths}
    for shared in (root / SHARED).glob("*.py"):
        if shared.resolve() not in linked:
            shared.unlink()
