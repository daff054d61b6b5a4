"""The loop taken one step at a time, by a person or a coding agent: ask for a prompt, then submit replies."""

from agent.search.moves import choose
from agent.search.prompts import Prompter
from agent.search.session import Session
from agent.store.records import Origin
from agent.store.runs import Listener, Run
from evaluator.limits import REPLY_BYTES


def next_prompt(session: Session) -> str:
    history = session.history()
    return Prompter(session).render(choose(history, 1)[0], history)


def submit(session: Session, replies: list[str], listener: Listener) -> Run:
    """The replies count as answers to the prompt that `next_prompt` gives now."""
    history = session.history()
    (move,) = choose(history, 1)
    origin = Origin(
        author=session.options.author or "unknown", parent=move.parent.id if move.parent else None, approach=move.label
    )
    run = session.start_run(listener)
    turn = 1 + max((attempt.turn for attempt in history), default=0)
    for reply in replies:  # of one that is too large, only enough to show that it is
        run.propose(turn, origin, {"reply.md": reply[: REPLY_BYTES + 1]})
    session.settle(run)
    return run
