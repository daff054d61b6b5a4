"""`cache`: how large the build cache is, and clearing it."""

from agent.report.console import say, say_json
from evaluator.build import cache as build_cache
from evaluator.limits import GIB


def cache(clear: bool, as_json: bool) -> int:
    root, limit = build_cache.cache_root(), build_cache.cache_limit()
    freed = build_cache.clear() if clear else 0
    entries = {kind: build_cache.entries(kind) for kind in build_cache.KINDS}
    counts = {kind: len(found) for kind, found in entries.items()}
    size = sum(entry.usage()[1] for found in entries.values() for entry in found)
    if as_json:
        say_json({"path": str(root), "bytes": size, "limit_bytes": limit, "freed_bytes": freed, **counts})
        return 0
    if clear:
        say(f"Freed {freed / GIB:.2f} GiB." + (" The rest is in use." if any(counts.values()) else ""))
    contents = ", ".join(f"{kind}: {count}" for kind, count in counts.items() if count) or "empty"
    say(f"{root}: {size / GIB:.2f} of {limit / GIB:g} GiB ({contents})")
    return 0
