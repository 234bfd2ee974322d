"""How each engine's server is started and asked for tokens. Neither engine is imported."""

from __future__ import annotations

from typing import Any, ClassVar, Protocol

Prompt = str | list[int]
Json = dict[str, Any]
Step = dict[int, float]  # the likeliest tokens of one step, and their log-probabilities

TOP_TOKENS = 20  # vLLM's default limit


class Dialect(Protocol):
    path: ClassVar[str]

    def serve(self, model: str) -> list[str]:
        """Return Python's arguments that start the server."""

    def stream_request(self, prompt: list[int], tokens: int) -> Json:
        """Return a request that samples `tokens` tokens, and streams them."""

    def tokens_so_far(self, event: Json) -> int:
        """Return how many tokens a stream has delivered, up to and including this event."""

    def greedy_request(self, prompt: Prompt, tokens: int) -> Json:
        """Return a request for the likeliest continuation, with log-probabilities."""

    def greedy_answer(self, reply: Json) -> tuple[list[int], list[Step]]:
        """Return the chosen tokens, and each step's log-probabilities."""


class Vllm:
    path: ClassVar[str] = "/v1/completions"

    def serve(self, model: str) -> list[str]:
        return ["-m", "vllm.entrypoints.cli.main", "serve", model]

    def stream_request(self, prompt: list[int], tokens: int) -> Json:
        usage = {"include_usage": True, "continuous_usage_stats": True}
        return self._request(prompt, tokens, 1) | {"stream": True, "stream_options": usage}

    def tokens_so_far(self, event: Json) -> int:
        return event["usage"]["completion_tokens"]

    def greedy_request(self, prompt: Prompt, tokens: int) -> Json:
        logprobs = {"logprobs": TOP_TOKENS, "return_tokens_as_token_ids": True}
        return self._request(prompt, tokens, 0) | logprobs

    def greedy_answer(self, reply: Json) -> tuple[list[int], list[Step]]:
        def token(name: str) -> int:
            return int(name.removeprefix("token_id:"))

        logprobs = reply["choices"][0]["logprobs"]
        steps = [{token(name): p for name, p in top.items()} for top in logprobs["top_logprobs"]]
        return [*map(token, logprobs["tokens"])], steps

    def _request(self, prompt: Prompt, tokens: int, temperature: float) -> Json:
        sampling = {"max_tokens": tokens, "temperature": temperature, "ignore_eos": True}
        return {"prompt": prompt} | sampling


class Sglang:
    path: ClassVar[str] = "/generate"  # its OpenAI route needs a tokenizer

    def serve(self, model: str) -> list[str]:
        return ["-m", "sglang.launch_server", f"--model-path={model}"]

    def stream_request(self, prompt: list[int], tokens: int) -> Json:
        return self._request(prompt, tokens, 1) | {"stream": True}

    def tokens_so_far(self, event: Json) -> int:
        return event["meta_info"]["completion_tokens"]

    def greedy_request(self, prompt: Prompt, tokens: int) -> Json:
        logprobs = {"return_logprob": True, "top_logprobs_num": TOP_TOKENS}
        return self._request(prompt, tokens, 0) | logprobs

    def greedy_answer(self, reply: Json) -> tuple[list[int], list[Step]]:
        meta = reply["meta_info"]
        steps = [{token: p for p, token, _ in top} for top in meta["output_top_logprobs"]]
        return [token for _, token, _ in meta["output_token_logprobs"]], steps

    def _request(self, prompt: Prompt, tokens: int, temperature: float) -> Json:
        sampling = {"max_new_tokens": tokens, "temperature": temperature, "ignore_eos": True}
        return {"text" if isinstance(prompt, str) else "input_ids": prompt} | {
            "sampling_params": sampling
        }


DIALECTS: dict[str, Dialect] = {"vllm": Vllm(), "sglang": Sglang()}
