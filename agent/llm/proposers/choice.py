"""Opens the proposer that the options name."""

from contextlib import AbstractContextManager, closing, nullcontext

from agent.llm.proposers.base import Proposer
from agent.llm.proposers.command import CommandProposer
from agent.options import Options
from evaluator import UsageError


def open_proposer(options: Options) -> AbstractContextManager[Proposer | None]:
    """It gives None where the fuser works alone."""
    if options.command:
        return closing(CommandProposer(options.command, options.reply_timeout))
    if options.model:
        from agent.llm.proposers.endpoint import EndpointProposer  # importing openai takes a second

        return closing(EndpointProposer(options))
    if not options.fuser:
        raise UsageError("With --no-fuser, nothing would write candidates. Give --model or --command.")
    if options.backend == "cuda":
        raise UsageError("The fuser writes Triton and C++. For --backend cuda, give --model or --command.")
    return nullcontext()
