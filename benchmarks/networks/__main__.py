"""Times networks under the backend, beside the faster of torch.compile's reduce-overhead and max-autotune.

All compile side by side, and are then timed in alternating rounds with the GPU locked. max-autotune keeps Inductor's
usual cache, so its tuning carries over to the next run. The other two start from empty caches, so that their times to
the first result compare.

Run little other fusewright work on the GPU meanwhile. Autotuning takes the lock for each operator that it tunes, and
would wait for a judge's whole turn every time.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from typing import Any

from agent.report.console import say_table, tell
from benchmarks.networks.contestant import OURS, ask, holding, start
from benchmarks.networks.workloads import WORKLOADS, maker_of

BASELINES = ("reduce-overhead", "max-autotune")
_ROUNDS, _CALLS = 15, 8
_HEADER = ["network", *(f"{name}, ms" for name in (*BASELINES, OURS)), "speed-up", "memory, MiB", "first result, s"]


def measure(network: str, arguments: argparse.Namespace) -> dict[str, Any]:
    with ExitStack() as stack:
        processes, starting = {}, {}
        for name in (*arguments.baselines, OURS):
            cache = None if name == "max-autotune" else stack.enter_context(tempfile.TemporaryDirectory())
            processes[name] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            starting[name] = processes[name].submit(start, network, name, arguments.frozen, arguments.workspace, cache)
        results = {name: future.result() for name, future in starting.items()}
        times: dict[str, list[float]] = {name: [] for name in processes}
        with holding(results[OURS]["gpu"], "exclusive"):
            for _ in range(_ROUNDS):
                for name, process in processes.items():
                    times[name].append(process.submit(ask, "milliseconds", _CALLS).result())
        objection = processes[OURS].submit(ask, "objection").result()
    for name, result in results.items():
        del result["gpu"]
        result |= {"ms": statistics.median(times[name]), "fastest_round_ms": min(times[name])}
    return {"network": network, "frozen": arguments.frozen, "objection": objection, "results": results}


def row_of(line: dict[str, Any]) -> list[str]:
    """Memory is beside the faster baseline's, and the first result beside reduce-overhead's."""
    results, ours = line["results"], line["results"][OURS]
    best = min((results[name] for name in BASELINES if name in results), key=lambda each: each["ms"], default=None)
    pairs = (("memory_mib", best), ("first_result_s", results.get("reduce-overhead")))
    return [
        line["network"],
        *(f"{results[name]['ms']:.3g}" if name in results else "" for name in (*BASELINES, OURS)),
        f"{best['ms'] / ours['ms']:.2f}" if best else "",
        *(" / ".join(f"{each[key]:.0f}" for each in (ours, other) if each) for key, other in pairs),
        str(sum(ours["replaced"].values())),
        line["objection"] or "right",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.networks", description=__doc__)
    others = "timm/, torchvision/, pretrained/ or decode/MODEL"
    names = f"from {', '.join(WORKLOADS)}, {others}, with any @BATCH; by default all"
    parser.add_argument("networks", nargs="*", metavar="NETWORK", help=names)
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=BASELINES)
    parser.add_argument("--frozen", action="store_true", help="freeze the weights, on both sides")
    parser.add_argument("--workspace", help="use its solutions too")
    parser.add_argument("--jobs", type=int, default=1, help="how many networks compile at a time")
    parser.add_argument("--json", action="store_true", help="print a line for each network as it ends")
    arguments = parser.parse_args()
    networks, lines = arguments.networks or list(WORKLOADS), {}
    try:
        list(map(maker_of, networks))
    except ValueError as error:
        parser.error(str(error))
    with ThreadPoolExecutor(arguments.jobs) as pool:
        futures = {pool.submit(measure, network, arguments): network for network in networks}
        for future in as_completed(futures):
            if failure := future.exception():
                tell(f"{futures[future]} failed: {type(failure).__name__}: {failure}")
                continue
            lines[futures[future]] = future.result()
            if arguments.json:
                print(json.dumps(future.result()), flush=True)
    if not arguments.json:
        rows = [row_of(lines[network]) for network in networks if network in lines]
        say_table([*_HEADER, "blocks replaced", "outputs"], rows, "markdown")
    return int(len(lines) < len(set(networks)) or any(line["objection"] for line in lines.values()))


if __name__ == "__main__":
    sys.exit(main())
