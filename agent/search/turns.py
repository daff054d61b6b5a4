"""The steps of a turn that the loop and a coding agent have in common."""

from agent.llm.replies.edits import PARENT_FILE, may_edit
from agent.search.history import to_port
from agent.search.moves import Move, choose
from agent.search.session import Session
from agent.store.runs import Attempt


def next_moves(session: Session, attempts: list[Attempt], width: int) -> list[Move]:
    description = session.description
    return choose(attempts, width, description.compute_floor_ms > description.memory_floor_ms, to_port(session))


def reply_files(move: Move, reply: str) -> dict[str, str]:
    """An edit is saved with the source that it applies to, so that it can be judged after that has gone."""
    if move.parent and may_edit(reply):
        return {"reply.md": reply, PARENT_FILE: move.parent.read()}
    return {"reply.md": reply}
