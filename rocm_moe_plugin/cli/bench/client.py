"""The requests that time a server, and those that record what it computes.

The engines' own benchmark clients need a tokenizer, which dummy weights lack, return no
log-probabilities, and import the whole engine for each measurement.
"""

from __future__ import annotations

import http.client
import json
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from statistics import median
from typing import NamedTuple, TypeVar

from ...runtime.files import MIB
from .dialects import Dialect, Json, Prompt, Step
from .server import Server, ServerError

T = TypeVar("T")
R = TypeVar("R")
LEAST_ANSWERS = 8  # at each concurrency, to each kind of prompt: some part ways at the first token
ANSWER_TOKENS = 16  # for each request in a batch, so that the first still decodes beside the last
MOST_ANSWER_TOKENS = 256
SHORT_PROMPT_TOKENS = 8
TEXTS = (
    "A mixture-of-experts layer sends each token to a few of its experts, because",
    "The river had been rising for three days when the miller decided to",
    "def binary_search(items, wanted):\n    low, high = 0, len(items)\n",
    "Twelve crates hold 288 apples in all, so five crates hold",
    "Le matin, avant d'ouvrir sa boutique, la boulangère",
    "为了让火车准时到达，调度员首先",  # noqa: RUF001
    "SELECT name, COUNT(*) AS orders FROM customers JOIN",
    "To make a simple tomato soup, begin by",
)


@dataclass(frozen=True)
class Workload:
    concurrencies: tuple[int, ...]
    input_tokens: int
    output_tokens: int
    rounds: int
    vocabulary: int  # prompts are drawn from the token ids below this
    has_tokenizer: bool

    def prompts(self, count: int, length: int, seed: object) -> list[list[int]]:
        """Return random prompts: alike for both servers, and new to each one's prefix cache."""
        rng = random.Random(f"{count} {length} {seed}")
        return [rng.choices(range(self.vocabulary), k=length) for _ in range(count)]

    def checked_prompts(self, concurrency: int) -> dict[str, Sequence[Prompt]]:
        """Return, by kind, whole batches of the prompts whose answers are compared.

        Long ones give the kernels the sizes that are timed. Short ones show smaller faults: a
        trained model is sure of a text, and random attention is not averaged away.
        """
        count = concurrency * math.ceil(LEAST_ANSWERS / concurrency)
        long = self.prompts(count, self.input_tokens, f"long at {concurrency}")
        if self.has_tokenizer:  # each starts differently, to miss the prefix cache
            texts = [f"{concurrency}.{n} {TEXTS[n % len(TEXTS)]}" for n in range(count)]
            return {"long": long, "short": texts}
        length = min(SHORT_PROMPT_TOKENS, self.input_tokens)
        return {"long": long, "short": self.prompts(count, length, f"short at {concurrency}")}


class Round(NamedTuple):
    """Requests that were sent together. The times are medians over them."""

    tpot_ms: float
    ttft_ms: float
    tokens_per_s: float


class Answer(NamedTuple):
    tokens: list[int]
    steps: list[Step]
    concurrency: int = 1
    prompts: str = "short"  # the kind of prompt that it answers

    @property
    def has_nan(self) -> bool:
        """Whether a log-probability is not a number. SGLang writes such a one as null."""
        return any(p is None or not p < math.inf for step in self.steps for p in step.values())


class Arrival(NamedTuple):
    seconds: float  # since the request was sent
    tokens: int  # in all, so far


def summarize(streams: Sequence[Sequence[Arrival]], seconds: float) -> Round:
    """Return a round's figures. An event may bring several tokens, so tokens are counted."""
    ends = [(stream[0], stream[-1]) for stream in streams]
    gaps = [(b.seconds - a.seconds) / (b.tokens - a.tokens) for a, b in ends if b.tokens > a.tokens]
    if not gaps:
        raise ServerError("the server sent each answer in one piece; raise --output-len")
    return Round(
        tpot_ms=1e3 * median(gaps),
        ttft_ms=1e3 * median(first.seconds for first, _ in ends),
        tokens_per_s=sum(last.tokens for _, last in ends) / seconds,
    )


@dataclass(frozen=True)
class Client:
    server: Server
    dialect: Dialect
    workload: Workload
    timeout: float

    def round(self, concurrency: int, seed: object) -> Round:
        """Send `concurrency` requests at once, and time them."""
        prompts = self.workload.prompts(concurrency, self.workload.input_tokens, seed)
        start = time.perf_counter()
        streams = _together(self._stream, prompts)
        return summarize(streams, time.perf_counter() - start)

    def answers(self, concurrency: int) -> list[Answer]:
        """Return greedy answers to fixed prompts, which are sent `concurrency` at once."""
        answers = []
        for kind, prompts in self.workload.checked_prompts(concurrency).items():
            send = partial(self._answer, concurrency, kind)
            for first in range(0, len(prompts), concurrency):
                answers += _together(send, prompts[first : first + concurrency])
        return answers

    def _stream(self, prompt: list[int]) -> list[Arrival]:
        wanted, arrivals = self.workload.output_tokens, [Arrival(0, 0)]
        request = self.dialect.stream_request(prompt, wanted)
        start = time.perf_counter()
        with self._post(request) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    now = time.perf_counter()
                    tokens = self.dialect.tokens_so_far(_parse(line.removeprefix(b"data: ")))
                    if tokens > arrivals[-1].tokens:
                        arrivals.append(Arrival(now - start, tokens))
        if arrivals[-1].tokens != wanted:
            raise ServerError(f"an answer ended after {arrivals[-1].tokens} of {wanted} tokens")
        return arrivals[1:]

    def _answer(self, concurrency: int, kind: str, prompt: Prompt) -> Answer:
        wanted = min(self.workload.output_tokens, ANSWER_TOKENS * concurrency, MOST_ANSWER_TOKENS)
        with self._post(self.dialect.greedy_request(prompt, wanted)) as response:
            tokens, steps = self.dialect.greedy_answer(_parse(response.read()))
        if not (steps and all(steps)):
            raise ServerError("the server returned no log-probabilities")
        if (count := min(len(tokens), len(steps))) != wanted:
            raise ServerError(f"an answer ended after {count} of {wanted} tokens")
        return Answer(tokens, steps, concurrency, kind)

    @contextmanager
    def _post(self, request: Json) -> Iterator[http.client.HTTPResponse]:
        body, headers = json.dumps(request).encode(), {"Content-Type": "application/json"}
        try:
            with self.server.connect(self.timeout) as connection:
                connection.request("POST", self.dialect.path, body, headers)
                response = connection.getresponse()
                if response.status != 200:
                    text = response.read(MIB).decode(errors="replace")
                    raise ServerError(f"the server answered with HTTP {response.status}: {text}")
                yield response
        except TimeoutError:
            raise ServerError(f"no answer for {self.timeout:g} s (see --timeout)") from None
        except (OSError, http.client.HTTPException) as error:
            raise ServerError(f"the server dropped a request: {error!r}") from None
        except (LookupError, TypeError, ValueError) as error:
            raise ServerError(f"the server's answer has an unknown form: {error!r}") from None


def _parse(text: bytes) -> Json:
    reply = json.loads(text)
    if "error" in reply:
        raise ServerError(f"the server answered with an error: {reply['error']}")
    return reply


def _together(send: Callable[[T], R], prompts: Sequence[T]) -> list[R]:
    """Send each prompt from a thread of its own. Ctrl-C does not wait for this pool's threads."""
    with ThreadPool(len(prompts)) as pool:
        return pool.map(send, prompts, chunksize=1)
