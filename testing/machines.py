"""AMD GPUs, as descriptions."""

from dataclasses import replace

from rocm_moe_plugin.runtime.device import KNOWN_DEVICES


def _known(key, name=None):
    return replace(KNOWN_DEVICES[key], name=name or key.upper())


MI300X, MI308X, MI355X, MI250X = map(_known, ("mi300x", "mi308x", "mi355x", "mi250x"))
RX7900, R9700 = _known("rx7900xtx", "Radeon RX 7900 XTX"), _known("r9700", "Radeon AI PRO R9700")
AMD = {gpu.name: gpu for gpu in (MI300X, MI308X, MI355X, MI250X, RX7900, R9700)}

TABLE_HEADER = "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName,tflops,bw,errRatio"


def write_table(path, gpu, shapes, ms=(16, 64), library="ck", us=10.0, split_k=0):
    """Add rows to a table in aiter's format. Each M gets a kernel of its own."""
    lines = [] if path.exists() else [TABLE_HEADER]
    for n, k in shapes:
        key = f"{gpu.arch},{gpu.compute_units}"
        lines += [f"{key},{m},{n},{k},{library},0,{split_k},{us},tile{m},1,1,0" for m in ms]
    with path.open("a") as file:
        file.write("\n".join(lines) + "\n")
    return path
