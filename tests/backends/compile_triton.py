"""Compiles the Triton kernels for sm_90 and prints each one's properties as JSON.

Its argument is the compute dtype, fp32 or fp64.
A separate program, because the test process runs Triton in interpreter mode.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lipkern._backends.triton import (
    clip_convolution,
    convolutions,
    depthwise,
    matrices,
    ritz,
    vectors,
    weights,
)
from lipkern._backends.triton.lanczos import get_compile_options


def list_kernels():
    modules = clip_convolution, convolutions, depthwise, matrices, ritz, vectors, weights
    functions = [f for module in modules for f in vars(module).values() if hasattr(f, "arg_names")]
    return {f.__name__: f for f in functions if is_kernel(f)}.values()


def is_kernel(function):
    has_result = function.fn.__annotations__["return"] is not None
    return function.arg_names[:3] == ["table", "programs", "workspace"] and not has_result


def count_load_sizes(ptx):
    """The number of global load instructions of each size in bytes."""
    loads = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    return Counter(int(length or 1) * int(bits) // 8 for length, bits in loads)


def compile_kernel(kernel, compute_dtype, **constants):
    types = {"table": "*i64", "programs": "*i32", "step_count": "*i64"}
    types |= {"skip": "*fp32", "caps": "*fp64"}
    types |= dict.fromkeys(["workspace", "group_results", "norms"], f"*{compute_dtype}")
    types |= dict.fromkeys(["iteration", "max_iterations", "next_clip"], "i32")
    types |= dict.fromkeys(
        ["jitter", "tolerance", "resolution", "remainder_share", "max_overshoot"], "fp64"
    )
    types |= dict.fromkeys(constants, "constexpr")
    signature = {name: types[name] for name in kernel.arg_names}
    # A launch specialises on the alignment of these three, which is that of an allocation.
    attributes = {(index,): [["tt.divisibility", 16]] for index in range(3)}
    source = ASTSource(kernel, signature, constants, attributes)
    options = get_compile_options(
        kernel, {"fp32": torch.float32, "fp64": torch.float64}[compute_dtype]
    )
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        # Disassembling is slow, and only the convolutions must use tensor cores.
        is_product = kernel.fn.__module__ == convolutions.__name__
        dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", *["-sass"] * is_product]
        text = subprocess.check_output([*dump, cubin.name], text=True)
    return {
        "registers": int(re.search(r"REG:(\d+)", text)[1]),
        "stack": int(re.search(r"STACK:(\d+)", text)[1]),
        "load_bytes": count_load_sizes(compiled.asm["ptx"]),
        "fp_fusion": compiled.metadata.enable_fp_fusion,
        "tensor_cores": is_product and bool(re.search(r"\b(HGMMA|HMMA|DMMA)", text)),
    }


def main(compute_dtype):
    properties = {}
    for kernel in list_kernels():
        choices = {
            "WEIGHT_DTYPE": [tl.float32, tl.bfloat16] if compute_dtype == "fp32" else [tl.float64],
            "TILE_PIXELS": [32],
            "MATRIX_SIZE": [16, 32],
        }
        names = [name for name in choices if name in kernel.arg_names]
        for values in itertools.product(*(choices[name] for name in names)):
            label = " ".join(map(str, [kernel.__name__, compute_dtype, *values]))
            constants = dict(zip(names, values, strict=True))
            properties[label] = compile_kernel(kernel, compute_dtype, **constants)
    print(json.dumps(properties, indent=0))


if __name__ == "__main__":
    main(sys.argv[1])
