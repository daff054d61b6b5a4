"""The loop taken one step at a time, by a person or a coding agent: ask for a prompt, then submit replies."""

from agent.search.history import history
from agent.search.moves import Move, tidy
from agent.search.prompts import Prompter
from agent.search.session import Session
from agent.search.turns import next_moves, reply_files
from agent.store.runs import Attempt, Listener, Run
from evaluator.limits import REPLY_BYTES


def next_prompt(session: Session) -> str:
    attempts = history(session)
    return Prompter(session).render(_next_move(session, attempts), attempts)


def submit(session: Session, replies: list[str], listener: Listener) -> Run:
    """The replies count as answers to the prompt that `next_prompt` gives now."""
    attempts = history(session)
    move = _next_move(session, attempts)
    origin = move.origin(session.options.author or "unknown")
    run = session.start_run(listener)
    turn = 1 + max((attempt.turn for attempt in attempts), default=0)
    with run.claimed():
        for reply in replies:  # of one that is too large, only enough to show that it is
            run.propose(turn, origin, reply_files(move, reply[: REPLY_BYTES + 1]))
        session.settle(run)
    return run


def _next_move(session: Session, attempts: list[Attempt]) -> Move:
    return tidy(attempts) if session.options.tidy else next_moves(session, attempts, 1)[0]
