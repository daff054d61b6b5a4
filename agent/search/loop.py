"""The search on one problem. Its whole state is in the workspace, so a resumed run takes the same path through here."""

from concurrent.futures import as_completed

from agent.fuser import proposer as fuser
from agent.llm.proposers.base import PromptTooLong, Proposer
from agent.search.budget import Budget, least_time_ms, no_more_to_gain
from agent.search.history import history, stored_attempts
from agent.search.moves import Move, tidy
from agent.search.prompts import Prompter, tokens_in
from agent.search.session import Session
from agent.search.tools import tools_for
from agent.search.turns import next_moves, reply_files
from agent.store.events import Activity, Finished, Note
from agent.store.records import Origin
from agent.store.runs import Attempt, Run, fastest
from evaluator.process.background import in_background

_CLOSE_CALL = 1.05  # the fuser's own timings are rough, so the evaluator decides between programs this close


class Search:
    """Starts from the fuser's kernel and the stored best, and then asks a model for candidates, turn by turn."""

    def __init__(self, session: Session, run: Run, proposer: Proposer | None, budget: Budget) -> None:
        self._session, self._run, self._proposer, self._budget = session, run, proposer, budget
        self._options, self._prompter = session.options, Prompter(session)
        budget.charge(run)

    def carry_out(self) -> str:
        """Returns why it stopped."""
        with self._run.claimed():
            self._session.settle(self._run)
            if self._needs_fuser():
                self._fuse()
            reason = "the fuser has tried its programs"
            if self._proposer:
                self._judge_stored_best()
                reason = self._take_turns(self._proposer)
                self._tidy(self._proposer)
            self._run.emit(Finished(reason=reason))
        return reason

    def _needs_fuser(self) -> bool:
        if not self._options.fuser or any(attempt.turn or attempt.time_ms for attempt in self._run.attempts):
            return False
        if not (self._proposer and stored_attempts(self._session)):
            return True
        return not any(attempt.origin.author == fuser.AUTHOR and attempt.time_ms for attempt in history(self._session))

    def _judge_stored_best(self) -> None:
        """So that the model's replies are compared with a time from today, and the run's best is the true best."""
        run = self._run
        if any(attempt.turn for attempt in run.attempts):
            return
        for best in stored_attempts(self._session)[:1]:
            origin = best.origin_of_a_copy
            if not any(attempt.id == best.id or attempt.origin.approach == origin.approach for attempt in run.attempts):
                run.propose(0, origin, {"reply.md": best.source})
                self._session.settle(run)

    def _fuse(self) -> None:
        session, run = self._session, self._run
        if session.settings.backward:
            run.emit(Note(text="The fuser writes no backward pass. Give --model or --command, or `submit` a kernel."))
            return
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
        session, run, options = self._session, self._run, self._options
        for turn in range(1, options.turns + 1):
            earlier = history(session, run, turn)
            moves = next_moves(session, earlier, options.width)
            for attempt in run.attempts:  # a resumed turn asks only for the replies that it lacks
                if attempt.turn == turn and moves:
                    moves.remove(next((move for move in moves if move.label == attempt.origin.approach), moves[0]))
            if not moves:
                continue
            floor_ms = least_time_ms(session.description)
            if reason := self._budget.exhausted() or no_more_to_gain(run, turn - 1, floor_ms, options):
                return reason
            self._take_turn(proposer, turn, moves, earlier)
        return "1 turn is done" if options.turns == 1 else f"{options.turns} turns are done"

    def _tidy(self, proposer: Proposer) -> None:
        run = self._run
        if not (self._options.tidy and fastest(run.attempts)) or self._budget.exhausted():
            return
        if run.attempts[-1].origin.approach != "tidy":  # or else a resumed run has already done it
            turn = 1 + max(attempt.turn for attempt in run.attempts)
            earlier = history(self._session, run, turn)
            self._take_turn(proposer, turn, [tidy(earlier)], earlier)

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
            tools = tools_for(self._session, move)
            reply = proposer.propose(prompt, lambda text: run.emit(Activity(strand=strand, text=text)), tools)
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
        origin = move.origin(self._options.author or proposer.author).model_copy(update={"usage": reply.usage})
        # Some servers file the whole of a finished reply under reasoning.
        files = {"prompt.md": prompt, **reply_files(move, reply.text or reply.reasoning)}
        files |= {"reasoning.md": reply.reasoning} if reply.reasoning else {}
        return run.propose(turn, origin, files, reply.cut_off)
