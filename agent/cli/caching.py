"""`cache`: how large the build cache is, and clearing it."""

from agent.cli.terminal import say, say_json
from evaluator import cache as build_cache
from evaluator.limits import GIB


def cache(clear: bool, as_json: bool) -> int:
    root, limit = build_cache.cache_root(), build_cache.cache_limit()
    freed = build_cache.clear() if clear else 0
    builds, headers = build_cache.entries("builds"), build_cache.entries("headers")
    size = sum(entry.usage()[1] for entry in (*builds, *headers))
    if as_json:
        counts = {"builds": len(builds), "headers": len(headers)}
        say_json({"path": str(root), "bytes": size, "limit_bytes": limit, "freed_bytes": freed, **counts})
        return 0
    if clear:
        say(f"Freed {freed / GIB:.2f} GiB." + " The rest is in use." * bool(builds or headers))
    say(f"{root}: {size / GIB:.2f} of {limit / GIB:g} GiB (builds: {len(builds)}, shared headers: {len(headers)})")
    return 0
