"""What a function's digest tells apart, and what it does not."""

import functools
from types import SimpleNamespace

import pytest

from rocm_moe_plugin.engines.skipped_code import digests, unread


class Read:
    def forward(self, x):
        return x * 2 + 0


class Retyped:
    def forward(self, x: int) -> int:
        """Twice x."""
        return (
            x * 2  # doubled
            + 0
        )  # fmt: skip


class OtherConstant:
    def forward(self, x):
        return x * 2 + 1


class Wrapped:
    @functools.wraps(Read.forward)
    def forward(self, x):
        return Read.forward(self, x) + 1


def digest(owner):
    ((_, found),) = digests([(owner, "forward")])
    return found


def test_comments_types_and_layout_do_not_count():
    assert digest(Retyped()) == digest(Read()) == "9757a02a6227"  # on any Python


@pytest.mark.parametrize(
    "owner",
    [OtherConstant(), Wrapped(), SimpleNamespace(forward=functools.partial(Read.forward, None))],
    ids=["a constant", "a wrapper under its name", "no source"],
)
def test_any_other_code_is_unread(owner):
    read = dict.fromkeys(("Read.forward", "OtherConstant.forward", "forward"), digest(Read()))
    assert unread([(Read(), "forward")], read) is None
    assert "not code that we have read" in unread([(owner, "forward")], read)
