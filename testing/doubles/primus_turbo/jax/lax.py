from .primitive.grouped_gemm.grouped_gemm import ck_grouped_gemm_p


def grouped_gemm(a, b, group_lens, group_offs=None, transA=False, transB=False, num_cu=-1):
    options = {"transA": transA, "transB": transB, "num_cu": num_cu}
    return ck_grouped_gemm_p.bind(a, b, group_lens, group_offs, **options)[0]
