"""`explain --device`, and the libraries of the GPU that is here."""

import pytest

from rocm_moe_plugin.aiter_tables.families import BPRESHUFFLE
from rocm_moe_plugin.cli import explain
from rocm_moe_plugin.cli.device_names import device_named
from rocm_moe_plugin.runtime import libraries
from rocm_moe_plugin.runtime.device import KNOWN_DEVICES, MODELS
from testing.machines import MI355X, write_table


@pytest.mark.parametrize(
    ("names", "arch", "compute_units"),
    [
        ("gfx1151|AMD Radeon 8060S|Radeon 8060S Graphics|strix-halo|Strix Halo", "gfx1151", 20),
        ("AMD Radeon(TM) 8060S Graphics|AMD RYZEN AI MAX+ PRO 395 w/ Radeon 8060S", "gfx1151", 20),
        ("Ryzen AI Max+ 395|AMD_Radeon_8060S|radeon8060s", "gfx1151", 20),
        ("mi100|MI-100|AMD Instinct MI100|gfx908:sramecc+:xnack-", "gfx908", 120),
        ("w7900|AMD Radeon PRO W7900 Dual Slot|Radeon Pro W7900 48GB|gfx1100", "gfx1100", 48),
        ("rx7900xt|7900 XT|AMD Radeon\u2122 RX 7900 XT", "gfx1100", 42),
        ("gfx1200|rx9060xt|AMD Radeon RX 9060 XT 16 GB", "gfx1200", 16),
        ("rx9070xt|AMD Radeon AI PRO R9700|AMD_Radeon_RX9070XT|GFX1201", "gfx1201", 32),
        ("AMD Instinct MI300X VF|AMD Instinct MI300X HF| mi300x oam |MI 300 X", "gfx942", 304),
        ("gfx942:sramecc+:xnack-|amdgcn-amd-amdhsa--gfx942:sramecc+:xnack-", "gfx942", 304),
        ("AMD Instinct MI308X (gfx942, 80 CUs)|MI308XHF", "gfx942", 80),
        ("AMD_Instinct_MI355_OAM|gfx950", "gfx950", 256),
        ("AMD Instinct MI250X / MI250|AMD Instinct MI250X/MI250|gfx90a", "gfx90a", 110),
        ("AMD Instinct MI50 (32GB)|AMD Radeon VII", "gfx906", 60),
        ("AMD Radeon Graphics (RADV GFX1153)", "gfx1153", 1),
    ],
)
def test_the_names_of_a_gpu(names, arch, compute_units):
    found = {name: device_named(name) for name in names.split("|")}
    assert {name: (gpu.arch, gpu.compute_units) for name, gpu in found.items()} == dict.fromkeys(
        found, (arch, compute_units)
    )


def test_every_model_answers_to_its_key_and_to_the_name_that_is_printed():
    for key, gpu in KNOWN_DEVICES.items():
        assert device_named(key) == device_named(gpu.name) == device_named(str(gpu)) == gpu


@pytest.mark.parametrize("arch", MODELS)
def test_every_architecture_gets_an_answer(arch, rocm_moe):
    for model in "kimi-k2.5", "qwen3-30b-a3b":
        result = rocm_moe("explain", model, "--device", arch, "--max-tokens=4", "--json")
        device, entries = result.json["device"], result.json["entries"]
        assert (result.status, device["arch"]) == (0, arch)
        assert device["compute_units"] == next(iter(MODELS[arch].values()), None)
        offered = {name for entry in entries for name in (entry["backend"], *entry["contenders"])}
        assert ("aiter" in offered) <= (arch in ("gfx942", "gfx950")) and "triton" in offered


@pytest.mark.parametrize(
    ("name", "said"),
    [
        *(
            (name, "nor another AMD GPU known here; the architectures are gfx906, ")
            for name in ("mi3000", "gfx9", "gfx900", "gfx9420", "gfx11-generic", "h100", "", "a\nb")
        ),
        ("AMD Radeon Graphics", "what drivers call many GPUs"),
    ],
)
def test_an_unknown_name_gets_one_line(name, said, rocm_moe):
    result = rocm_moe("explain", "kimi-k2.5", "--device", name)
    [line] = result.err.splitlines()
    assert result.status == 2 and repr(name) in line and said in line and not result.out


@pytest.mark.parametrize(
    ("version", "refusal"), [("0.1.19", ""), ("0.1.7", "aiter 0.1.7 is older than 0.1.19")]
)
def test_the_installed_aiters_release_counts(
    version, refusal, rocm_moe, pretend, monkeypatch, tmp_path
):
    pretend(MI355X)
    monkeypatch.setattr(explain, "_local_gpu", lambda notes: MI355X)
    monkeypatch.setattr(libraries, "installed_versions", lambda: {"aiter": version})
    write_table(tmp_path / f"{BPRESHUFFLE.stem}.csv", MI355X, [(3072, 1536)])
    flags = "--tp=8", "--engine=vllm", "--aiter-tables=.", "--max-tokens=16", "--json"
    entries = rocm_moe("explain", "deepseek-v3", *flags).json["entries"]
    [linear] = [entry for entry in entries if entry["shape"] == "3072x1536"]
    assert linear["passed_over"].get("aiter", "").partition(":")[0] == refusal
    assert (linear["backend"] == "aiter") == (not refusal)
