"""The loop taken one step at a time, by a person or a coding agent: ask for a prompt, then submit replies."""

from agent.bench import Bench
from agent.prompting import Prompter
from agent.search.moves import choose
from agent.store.records import Origin
from agent.store.runs import Listener, Run


def next_prompt(bench: Bench) -> str:
    history = bench.history()
    return Prompter(bench).render(choose(history, 1)[0], history)


def submit(bench: Bench, replies: list[str], listener: Listener) -> Run:
    """The replies count as answers to the prompt that `next_prompt` gives now."""
    history = bench.history()
    (move,) = choose(history, 1)
    origin = Origin(
        author=bench.options.author or "unknown", parent=move.parent.id if move.parent else None, approach=move.label
    )
    run = bench.start_run(listener)
    for reply in replies:
        run.propose(1 + max((attempt.turn for attempt in history), default=0), origin, {"reply.md": reply})
    bench.settle(run)
    return run
