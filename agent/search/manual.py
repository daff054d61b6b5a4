"""The loop taken one step at a time, by a person or a coding agent: ask for a prompt, then submit replies."""

from agent.search.moves import choose
from agent.search.prompts import Prompter
from agent.search.session import Bench
from agent.store.records import Origin
from agent.store.runs import Listener, Run
from evaluator.limits import REPLY_BYTES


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
    turn = 1 + max((attempt.turn for attempt in history), default=0)
    for reply in replies:  # of one that is too large, only enough to show that it is
        run.propose(turn, origin, {"reply.md": reply[: REPLY_BYTES + 1]})
    bench.settle(run)
    return run
