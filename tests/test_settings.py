from pathlib import Path

import pytest

from rocm_moe_plugin.settings import Settings, plugin_switch


def test_values_are_read_whatever_their_case_and_spacing():
    environ = {
        "ROCM_MOE_ROUTER": " Triton",
        "ROCM_MOE_LINEAR": "",
        "ROCM_MOE_STRICT": "TRUE",
        "ROCM_MOE_REPORT": "r.json",
    }
    assert Settings.read(environ) == Settings("triton", "auto", True, Path("r.json"))


@pytest.mark.parametrize("name", ["ROCM_MOE_ROUTER", "ROCM_MOE_LINEAR", "ROCM_MOE_STRICT"])
def test_a_misspelt_value_is_an_error(name):
    with pytest.raises(ValueError, match=f"{name}='maybe' is not valid; use one of"):
        Settings.read({name: "maybe"})


def test_a_misspelt_master_switch_or_name_only_warns(caplog):
    assert plugin_switch({"ROCM_MOE_PLUGIN": "enable"}) is None
    assert Settings.read({"ROCM_MOE_LINAER": "off"}) == Settings()
    assert "ROCM_MOE_PLUGIN='enable'" in caplog.text and "ROCM_MOE_LINAER" in caplog.text


@pytest.mark.parametrize(
    ("typed", "read"), [("0.35.0", "0.35.0"), (" v1.0 ", "1.0"), ("0.5.13.post1",) * 2, ("", None)]
)
def test_the_engine_version_is_read_as_typed(typed, read):
    assert Settings.read({"ROCM_MOE_ENGINE_VERSION": typed}).engine_version == read


@pytest.mark.parametrize("typed", ["main", "35", "0,35"])
def test_an_engine_version_that_is_no_release_is_refused(typed):
    with pytest.raises(ValueError, match=f"ROCM_MOE_ENGINE_VERSION='{typed}' is not valid"):
        Settings.read({"ROCM_MOE_ENGINE_VERSION": typed})
