import json

from rocm_moe_plugin.planning.report import Entry, Report
from testing.machines import MI300X


def example(rank=0):
    report = Report("vLLM 0.35.0", MI300X, rank, checked_kernels=3, check_seconds=0.5)
    engine = "engine", (("aiter", "untuned"), ("triton", "slower"), ("sgl_kernel", "slower"))
    for index in range(61):
        report.layers[f"layers.{index}.o_proj"] = Entry("linear", "7168x2048", *engine, "plain")
        report.layers[f"layers.{index}.q_b_proj"] = Entry("linear", "3072x1536", *engine, "plain")
        report.layers[f"layers.{index}.experts"] = Entry(
            "router", "top-8", "aiter", notes=("a note",)
        )
    return report


def test_a_whole_model_takes_a_few_lines():
    assert example().text().splitlines()[1:] == [
        "  router: aiter: top-8 (experts x61)",
        "      a note",
        "  linear: engine, plain: 7168x2048 (o_proj x61), 3072x1536 (q_b_proj x61)",
        "      not aiter: untuned",
        "      not triton or sgl_kernel: slower",
    ]


def test_each_rank_writes_a_file_of_its_own(tmp_path):
    for rank in (0, 3):
        example(rank).write(tmp_path / "new/report.json")
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == [
        "report.json",
        "report.rank3.json",
    ]
    written = json.loads((tmp_path / "new/report.rank3.json").read_text())
    assert (written["format_version"], written["rank"], written["device"]["arch"]) == (
        1,
        3,
        "gfx942",
    )
    linear = written["entries"][1]
    assert (linear["shape"], linear["backend"], len(linear["layers"])) == (
        "7168x2048",
        "engine",
        61,
    )
    assert linear["passed_over"] == {"aiter": "untuned", "triton": "slower", "sgl_kernel": "slower"}
