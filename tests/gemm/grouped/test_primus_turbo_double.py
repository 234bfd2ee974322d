"""The Primus-Turbo adapter, against the double."""

import pytest

from rocm_moe_plugin import BackendUnavailableError
from testing.grouped import assert_gradients, assert_right
from testing.machines import MI250X, MI300X, MI355X


@pytest.fixture
def calls(pretend):
    def on(gpu):
        pretend(gpu)
        import primus_turbo

        primus_turbo.calls.clear()
        return primus_turbo.calls

    return on


@pytest.mark.parametrize("transposed", [False, True])
def test_it_comes_first_with_int32_sizes_square_weights_and_gradients(transposed, calls):
    seen = calls(MI355X)
    assert_gradients([5, 0, 7], 12, 32, 32, transposed=transposed, num_cu=64)
    assert seen == [("grouped_gemm", 64)]


@pytest.mark.parametrize("gpu", [MI355X, MI300X], ids=lambda gpu: gpu.name)
@pytest.mark.parametrize("kind", ["16-bit", "plain"])
@pytest.mark.parametrize(("sizes", "meant"), [([4, -9, 7], [4, 0, 7]), ([15, 30, 2], [15, 5, 0])])
def test_it_never_sees_sizes_that_do_not_fit(sizes, meant, kind, gpu, calls):
    seen = calls(gpu)
    assert_right(kind, sizes, 128, 256, rows=20, meant=meant, backend=None)
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("gpu", "kind", "sizes", "options", "reason"),
    [
        (MI355X, "16-bit", [3], {}, "lone group"),
        (MI355X, "bpreshuffle", [3, 2], {}, "plain weights only"),
        (MI355X, "plain", [3, 2], {"num_cu": 8}, "ignores num_cu"),
        (MI355X, "mxfp4", [3, 2], {}, "no W4A16"),
        (MI355X, "fp8_channel", [3, 2], {}, "no per-channel FP8"),
        (MI250X, "16-bit", [3, 2], {}, "not gfx90a"),
    ],
)
def test_what_it_cannot_do_goes_to_triton(gpu, kind, sizes, options, reason, calls):
    seen = calls(gpu)
    assert_right(kind, sizes, 128, 128, rows=8, backend=None, **options)
    with pytest.raises(BackendUnavailableError, match=reason):
        assert_right(kind, sizes, 128, 128, backend="primus_turbo", **options)
    assert seen == []
