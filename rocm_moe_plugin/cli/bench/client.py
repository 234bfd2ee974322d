"""The requests that time a server, and those that record what it computes.

The engines' own benchmark clients need a tokenizer, which dummy weights lack, return no
log-probabilities, and import the whole engine for each measurement.
"""

from __future__ import annotations

import http.client
import json
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from statistics import median
from typing import NamedTuple, TypeVar

from .dialects import Dialect, Json, Prompt, Step
from .server import Server, ServerError

T = TypeVar("T")
R = TypeVar("R")
ANSWER_TOKENS = 16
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


class Round(NamedTuple):
    """Requests that were sent together. The times are medians over them."""

    tpot_ms: float
    ttft_ms: float
    tokens_per_s: float


class Answer(NamedTuple):
    tokens: list[int]
    steps: list[Step]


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

    def answers(self) -> list[Answer]:
        """Return greedy answers to fixed prompts: two sent alone, and the rest as one batch."""
        prompts: Sequence[Prompt] = TEXTS
        if not self.workload.has_tokenizer:
            prompts = self.workload.prompts(len(TEXTS), self.workload.input_tokens, "answers")
        return [*map(self._answer, prompts[:2]), *_together(self._answer, prompts[2:])]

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

    def _answer(self, prompt: Prompt) -> Answer:
        tokens = min(ANSWER_TOKENS, self.workload.output_tokens)
        with self._post(self.dialect.greedy_request(prompt, tokens)) as response:
            answer = Answer(*self.dialect.greedy_answer(_parse(response.read())))
        if not (answer.steps and all(answer.steps)):
            raise ServerError("the server returned no log-probabilities")
        return answer

    @contextmanager
    def _post(self, request: Json) -> Iterator[http.client.HTTPResponse]:
        body, headers = json.dumps(request).encode(), {"Content-Type": "application/json"}
        try:
            with self.server.connect(self.timeout) as connection:
                connection.request("POST", self.dialect.path, body, headers)
                response = connection.getresponse()
                if response.status != 200:
                    text = response.read(400).decode(errors="replace")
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
        raise ServerError(f"the server answered with an error: {reply['error']!s:.400}")
    return reply


def _together(send: Callable[[T], R], prompts: Sequence[T]) -> list[R]:
    """Send each prompt from a thread of its own. Ctrl-C does not wait for this pool's threads."""
    with ThreadPool(len(prompts)) as pool:
        return pool.map(send, prompts, chunksize=1)
