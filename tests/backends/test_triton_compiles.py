"""The Triton kernels compile for Hopper, which the interpreter cannot show."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from torch import nn

import lipkern

pytestmark = pytest.mark.extended

VECTORIZED_KERNELS = {
    "extend_basis",
    "measure_gradient",
    "measure_scale",
    "multiply_adjoint",
    "multiply_bands",
    "multiply_forward",
    "multiply_wide_adjoint",
    "multiply_wide_forward",
    "scale_groups",
    "subtract_gradient",
}


def list_launched_kernels():
    """The names of the kernels that the launcher's source passes to `launch`."""
    launcher = Path(lipkern.__file__).parent / "_backends/triton/lanczos.py"
    names = re.findall(r"self\.launch\(\s*\w+\.(\w+)", launcher.read_text(encoding="utf-8"))
    assert names
    return names


@pytest.mark.parametrize("compute_dtype", ["fp32", "fp64"])
def test_kernels_compile_with_wide_loads_and_tensor_cores_and_without_spills(compute_dtype):
    pytest.importorskip("triton")
    from lipkern._backends.triton.lanczos import _UNFUSED_KERNELS

    script = Path(__file__).with_name("compile_triton.py")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_DEFAULT_FP_FUSION": "0"}
    command = [sys.executable, script, compute_dtype]
    kernels = json.loads(subprocess.check_output(command, env=environment))
    assert {label.split()[0] for label in kernels} == set(list_launched_kernels())
    for name, properties in kernels.items():
        assert properties["stack"] == 0, name
        assert properties["fp_fusion"] == (name.split()[0] not in _UNFUSED_KERNELS), name
        if name.startswith(("multiply_forward", "multiply_adjoint")):
            assert properties["tensor_cores"], name
        if name.split()[0] in VECTORIZED_KERNELS:
            assert properties["load_bytes"].get("16"), name
        if name.startswith("multiply_bands"):
            # Each of 6 tile widths has an aligned branch, in which a thread loads 32 weights.
            itemsize = {"bf16": 2, "fp32": 4, "fp64": 8}[name.split()[-1]]
            assert properties["load_bytes"]["16"] >= 6 * 32 * itemsize // 16, name


def test_every_launch_sets_fused_multiply_add(monkeypatch, use_backend):
    """test_triton_branches.py checks which kernels are in `_UNFUSED_KERNELS`."""
    use_backend("interpreter")
    from triton.runtime.interpreter import InterpretedFunction

    from lipkern._backends.triton.lanczos import _UNFUSED_KERNELS

    run_kernel, fusion_options = InterpretedFunction.run, set()

    def record_launch(kernel, *arguments, **options):
        fusion_options.add((kernel.__name__, options.get("enable_fp_fusion")))
        return run_kernel(kernel, *arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "run", record_launch)
    lipkern.operator_norm(nn.Linear(2, 2), p=2)
    assert fusion_options
    assert fusion_options == {(name, name not in _UNFUSED_KERNELS) for name, _ in fusion_options}
