"""A decoder's compiled grammars. Compiling and masks run beside the steps, and flows take turns."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial

from headway.models.decoder.grammar_process import (
    MAX_COMPILE_BYTES,
    Advance,
    Channel,
    Compile,
    ForkServer,
    MatcherState,
)
from headway.models.decoder.round_robin import RoundRobinExecutor
from headway.models.runner import Resume
from headway.protocol.generation import Token, encode_token
from headway.scheduling import Result

MAX_COMPILE_S = 10  # of processor time, so a busy host refuses no more than an idle one
MAX_GRAMMARS = 256  # in use. A flow gets another only while it holds fewer than are free
CACHED_GRAMMARS = 32  # not in use
MAX_MASK_MS = 5  # of a mask's time that counts toward a step, which does not wait for it
THREADS = 4  # flows that compile at once, and flows that compute masks at once
TOO_COSTLY = (
    f"compiling it takes over {MAX_COMPILE_S} s of processor time, "
    f"or over {MAX_COMPILE_BYTES >> 30} GB of memory"
)


@dataclass(eq=False)
class Matcher:
    """One sequence's place in its grammar."""

    state: MatcherState | None = None  # None while it is being computed
    submit: Callable[[int], None] = field(init=False)

    def advance(self, token: int) -> None:
        self.state = None
        self.submit(token)


@dataclass(eq=False)
class Grammar:
    """Flows share no grammar, so none waits for another's masks or learns of its schemas."""

    flow: Hashable
    text: str
    resume: Resume = field(init=False)
    channel: Channel | None = None
    start: MatcherState | None = None  # once it is compiled
    matchers: dict[int, Matcher] = field(default_factory=dict)  # by job
    tokens: dict[int, int] = field(default_factory=dict)  # by job, until their masks have come
    ended: list[int] = field(default_factory=list)  # jobs, until the process is told
    has_turn: bool = False  # at computing masks


class GrammarPool:
    """`resume` takes the worker's lock, so it is never called under this one."""

    def __init__(self, server: ForkServer) -> None:
        self._server, self._lock = server, threading.Lock()
        self._grammars: dict[tuple[Hashable, str], Grammar] = {}
        self._of_job: dict[int, Grammar] = {}
        self._waiting: dict[Hashable, dict[Grammar, None]] = {}  # by flow, for room
        self._held: Counter[Hashable] = Counter()  # by flow
        self._idle: dict[Grammar, None] = {}  # least recently used first
        self._compiles = RoundRobinExecutor(THREADS, "headway-compile")
        self._masks = RoundRobinExecutor(THREADS, "headway-mask")

    def open(self, flow: Hashable, text: str, matchers: dict[int, Matcher], resume: Resume) -> None:
        """Resumes the jobs once the grammar is compiled, and then whenever they get a mask."""
        with self._lock:
            grammar = self._find(flow, text) or self._add(Grammar(flow, text))
            grammar.resume = resume
            grammar.matchers |= matchers
            for job, matcher in matchers.items():
                self._of_job[job], matcher.state = grammar, grammar.start
                matcher.submit = partial(self._submit, grammar, job)
            is_compiled = grammar.start is not None
        if is_compiled:
            resume(list(matchers), None)

    def release(self, jobs: Iterable[int]) -> None:
        """A compile that no job waits for is stopped."""
        with self._lock:
            for job in jobs:
                if grammar := self._of_job.pop(job, None):
                    del grammar.matchers[job]
                    grammar.tokens.pop(job, None)
                    grammar.ended.append(job)
                    if grammar.start:
                        self._queue_turn(grammar)
                    if not grammar.matchers:
                        self._retire(grammar)

    def close(self) -> None:
        self._compiles.close()
        self._masks.close()
        self._server.close()
        with self._lock:
            for grammar in list(self._grammars.values()):
                self._drop(grammar)

    def _find(self, flow: Hashable, text: str) -> Grammar | None:
        grammar = self._grammars.get((flow, text))
        if grammar and grammar in self._idle:
            if not (grammar.channel and grammar.channel.is_open):
                self._drop(grammar)
                return None
            del self._idle[grammar]
            self._held[flow] += 1
        return grammar

    def _add(self, grammar: Grammar) -> Grammar:
        self._grammars[grammar.flow, grammar.text] = grammar
        self._waiting.setdefault(grammar.flow, {})[grammar] = None
        self._admit()
        return grammar

    def _admit(self) -> None:
        while self._waiting:
            flow = min(self._waiting, key=self._held.__getitem__)
            if self._held[flow] >= MAX_GRAMMARS - self._held.total():
                return
            grammar = next(iter(self._waiting[flow]))
            self._stop_waiting(grammar)
            self._held[flow] += 1
            self._compiles.submit(flow, partial(self._compile, grammar))

    def _stop_waiting(self, grammar: Grammar) -> None:
        del self._waiting[grammar.flow][grammar]
        if not self._waiting[grammar.flow]:
            del self._waiting[grammar.flow]

    def _retire(self, grammar: Grammar) -> None:
        """Called when a grammar's last job has ended."""
        if grammar in self._waiting.get(grammar.flow, ()):
            self._stop_waiting(grammar)
        else:
            self._held -= Counter([grammar.flow])
        if grammar.start and self._is_kept(grammar):
            self._idle[grammar] = None
        else:
            self._drop(grammar)
        if len(self._idle) > CACHED_GRAMMARS:
            self._drop(next(iter(self._idle)))
        self._admit()

    def _is_kept(self, grammar: Grammar) -> bool:
        return self._grammars.get((grammar.flow, grammar.text)) is grammar

    def _drop(self, grammar: Grammar) -> None:
        """Ends the grammar's process. A later request compiles it again."""
        if self._is_kept(grammar):
            del self._grammars[grammar.flow, grammar.text]
        self._idle.pop(grammar, None)
        if grammar.channel:
            grammar.channel.close()

    def _compile(self, grammar: Grammar) -> None:
        if not self._is_kept(grammar):
            return
        try:
            channel = self._server.fork()
        except OSError as error:
            state = MatcherState(
                error=f"the grammar's process did not start: {error}", is_lost=True
            )
        else:
            with self._lock:
                grammar.channel = channel
                if not self._is_kept(grammar):
                    channel.close()
            try:
                channel.send(Compile(grammar.text, MAX_COMPILE_S))
                state = channel.receive(MatcherState)
            except OSError:
                state = MatcherState(error=TOO_COSTLY)
        with self._lock:
            if state.error is None:
                grammar.start = state
            else:
                self._drop(grammar)
            jobs = list(grammar.matchers)
            for matcher in grammar.matchers.values():
                matcher.state = state
        grammar.resume(jobs, None if state.error is None else failure(state))

    def _submit(self, grammar: Grammar, job: int, token: int) -> None:
        with self._lock:
            if job in grammar.matchers:  # a job may end while the next step holds it
                grammar.tokens[job] = token
                self._queue_turn(grammar)

    def _queue_turn(self, grammar: Grammar) -> None:
        if not grammar.has_turn:
            grammar.has_turn = True
            self._masks.submit(grammar.flow, partial(self._compute_masks, grammar))

    def _compute_masks(self, grammar: Grammar) -> None:
        assert grammar.channel
        with self._lock:
            asked, grammar.ended = Advance(list(grammar.tokens.items()), grammar.ended), []
        started = time.monotonic()
        try:
            grammar.channel.send(asked)
            states = grammar.channel.receive(list[MatcherState])
        except OSError:
            lost = MatcherState(error="the grammar's process has ended", is_lost=True)
            states = [lost] * len(asked.tokens)
            with self._lock:
                self._drop(grammar)
        jobs = [job for job, _ in asked.tokens[: len(states)]]
        each_ms = min(1000 * (time.monotonic() - started) / max(len(jobs), 1), MAX_MASK_MS)
        with self._lock:
            for job, state in zip(jobs, states, strict=True):
                if job in grammar.matchers:
                    del grammar.tokens[job]
                    grammar.matchers[job].state = state._replace(took_ms=each_ms)
            grammar.has_turn = False
            if grammar.tokens or grammar.ended:
                self._queue_turn(grammar)
        if jobs:
            grammar.resume(jobs, None)


def failure(state: MatcherState) -> Result:
    """The last result of a sequence whose grammar has an error."""
    if state.is_lost:
        return Result(error=state.error)
    return Result(encode_token(Token(0, "stop", 0, error=state.error)))
