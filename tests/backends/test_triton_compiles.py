"""The Triton kernels compile for Hopper, which the interpreter cannot show."""

import itertools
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


def list_launched_kernels():
    """The names of the kernels that the launcher's source passes to `launch`."""
    launcher = Path(lipkern.__file__).parent / "_backends/triton/lanczos.py"
    names = re.findall(r"self\.launch\(\s*\w+\.(\w+)", launcher.read_text(encoding="utf-8"))
    assert names
    return names


def test_kernels_compile_without_spills_and_convolutions_use_tensor_cores():
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_triton.py")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_DEFAULT_FP_FUSION": "0"}
    kernels = json.loads(subprocess.check_output([sys.executable, script], env=environment))
    compiled = {tuple(label.split()[:2]) for label in kernels}
    assert compiled == set(itertools.product(list_launched_kernels(), ("fp32", "fp64")))
    for name, properties in kernels.items():
        assert properties["stack"] == 0, name
        assert properties["fp_fusion"], name
        if name.startswith(("multiply_forward", "multiply_adjoint")):
            assert properties["tensor_cores"] == name.endswith(" 32"), name


def test_every_launch_enables_fused_multiply_add(monkeypatch, use_backend):
    use_backend("interpreter")
    from triton.runtime.interpreter import InterpretedFunction

    run_kernel, fusion_options = InterpretedFunction.run, []

    def record_launch(kernel, *arguments, **options):
        fusion_options.append(options.get("enable_fp_fusion"))
        return run_kernel(kernel, *arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "run", record_launch)
    lipkern.operator_norm(nn.Linear(2, 2), p=2)
    assert set(fusion_options) == {True}
