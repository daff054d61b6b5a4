"""The search on one problem. Its whole state is the run's log, so a resumed run takes the same path through here."""

from concurrent.futures import as_completed

from agent.fuser import proposer as fuser
from agent.llm.proposers.base import PromptTooLong, Proposer
from agent.search.budget import Budget, no_more_to_gain
from agent.search.moves import Move, choose
from agent.search.prompts import Prompter, tokens_in
from agent.search.session import Session
from agent.store.events import Activity, Finished, Note
from agent.store.records import Origin
from agent.store.runs import Attempt, Run, fastest
from evaluator.process.background import in_background

_CLOSE_CALL = 1.05  # the fuser's own timings are rough, so the evaluator decides between programs this close


class Search:
    def __init__(self, session: Session, run: Run, proposer: Proposer | None, budget: Budget) -> None:
        self._session, self._run, self._proposer, self._budget = session, run, proposer, budget
        self._options, self._prompter = session.options, Prompter(session)
        budget.charge(run)

    def carry_out(self) -> str:
        """Returns why it stopped."""
        self._session.settle(self._run)
        if self._options.fuser and not any(attempt.turn or attempt.time_ms for attempt in self._run.attempts):
            self._fuse()
        reason = self._take_turns(self._proposer) if self._proposer else "the fuser has tried its programs"
        self._run.emit(Finished(reason=reason))
        return reason

    def _fuse(self) -> None:
        session, run = self._session, self._run
        run.emit(Activity(strand="fuser", text="tracing, fusing and tuning"))
        fused = fuser.fuse(session.evaluator, session.problem, session.settings, self._options.max_extra_memory)
        run.emit(Activity(strand="fuser"))
        for note in fused.notes:
            run.emit(Note(text=note))
        to_beat = None
        for program in fused.programs:
            if to_beat is not None and (program.tuned_ms or 0) > to_beat:
                break
            origin = Origin(author=fuser.AUTHOR, approach=program.approach, rewrites=program.rewrites)
            run.propose(0, origin, {"reply.md": program.source})
            session.settle(run)
            if to_beat is None and fastest(run.attempts):
                to_beat = (program.tuned_ms or 0) * _CLOSE_CALL

    def _take_turns(self, proposer: Proposer) -> str:
        run, options = self._run, self._options
        for turn in range(1, options.turns + 1):
            earlier = [attempt for attempt in run.attempts if attempt.turn < turn]
            moves = choose(earlier, options.width)
            for attempt in run.attempts:  # a resumed turn asks only for the replies that it lacks
                if attempt.turn == turn and moves:
                    moves.remove(next((move for move in moves if move.label == attempt.origin.approach), moves[0]))
            if not moves:
                continue
            if reason := self._budget.exhausted() or no_more_to_gain(
                run, turn - 1, self._session.description.floor_ms, options
            ):
                return reason
            self._take_turn(proposer, turn, moves, earlier)
        return "1 turn is done" if options.turns == 1 else f"{options.turns} turns are done"

    def _take_turn(self, proposer: Proposer, turn: int, moves: list[Move], earlier: list[Attempt]) -> None:
        """Each reply is built and judged as it comes, while the others are still being written."""

        def ask(slot: int, move: Move) -> None:
            strand = f"turn {turn}, reply {slot}"
            try:
                self._session.begin(self._run, self._ask(proposer, turn, move, earlier, strand))
            finally:
                self._run.emit(Activity(strand=strand))

        asked = [in_background(ask, slot, move) for slot, move in enumerate(moves, 1)]
        for _ in as_completed(asked):
            self._session.settle(self._run)
        for reply in asked:  # only now, because the replies that did come are paid for
            reply.result()

    def _ask(self, proposer: Proposer, turn: int, move: Move, earlier: list[Attempt], strand: str) -> Attempt:
        run, prompter = self._run, self._prompter
        prompt = prompter.render(move, earlier)
        run.emit(Activity(strand=strand, text=f"asking {proposer.author} ({move.label})"))
        try:
            reply = proposer.propose(prompt, lambda text: run.emit(Activity(strand=strand, text=text)))
        except PromptTooLong:
            prompter.budget = min(prompter.budget, tokens_in(prompt) * 2 // 3)
            if prompter.render(move, earlier) == prompt:
                raise
            run.emit(Note(text="The prompt is too long for the model, so a shorter one follows."))
            return self._ask(proposer, turn, move, earlier, strand)
        if 1000 <= reply.usage.input_tokens < min(prompter.budget, tokens_in(prompt) / 2):
            prompter.budget = reply.usage.input_tokens
            run.emit(
                Note(text=f"The server seems to cut prompts to {prompter.budget:,} tokens. Raise its context size.")
            )
        author = self._options.author or proposer.author
        origin = Origin(
            author=author, parent=move.parent.id if move.parent else None, approach=move.label, usage=reply.usage
        )
        # Some servers file the whole of a finished reply under reasoning.
        files = {"prompt.md": prompt, "reply.md": reply.text or reply.reasoning}
        files |= {"reasoning.md": reply.reasoning} if reply.reasoning else {}
        return run.propose(turn, origin, files, reply.cut_off)
