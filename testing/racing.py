"""A start-up race on CPU tensors, with kernels whose speed the test sets."""

import tempfile

from rocm_moe_plugin.measure import timer


def set_speeds(monkeypatch, speeds, slowdown=lambda: 1.0):
    """Time each backend as `speeds[backend](tokens)` microseconds, and remember races afresh.

    A speed may be a list of samples, and `speeds[backend, "FP8"]` is for input that is FP8 already.
    `speeds[backend, "host"]` is the host's time for a call, by default none.
    `slowdown()` is what the timer finds when it looks for other processes on the GPU.
    Returns the list of (backend, tokens) that were timed. Call this before the plugin reads its
    switches, or else pass ROCM_MOE_CACHE yourself.
    """
    timed = []

    def samples(call):
        backend = call.plan.backend
        timed.append((backend, call.tokens))
        speed = speeds.get((backend, "FP8")) if call.form else None
        us = (speed or speeds.get(backend, lambda tokens: 1e6))(call.tokens)
        return us if isinstance(us, list) else [us] * 10

    def paper_timer(contenders, brief=False):
        return [samples(calls[0]) for calls in contenders]

    def host_us(contenders, gpu_us=0.0):
        return [speeds.get((calls[0].plan.backend, "host"), 0.0) for calls in contenders]

    folder = tempfile.TemporaryDirectory()
    paper_timer.keeps_alive, paper_timer.slowdown = folder, slowdown
    paper_timer.in_turns, paper_timer.forget = lambda pair, _: paper_timer(pair), lambda: None
    paper_timer.round_us = lambda pair: 0.0
    monkeypatch.setenv("ROCM_MOE_CACHE", folder.name)
    monkeypatch.setattr(timer, "can_time", lambda where: True)
    monkeypatch.setattr(timer, "cold_timer", lambda where: paper_timer)
    monkeypatch.setattr(timer, "host_us", host_us)
    return timed
