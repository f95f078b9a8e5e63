"""Nothing relies on the side effect of an import statement, which PEP 810 may defer."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys

sys.set_lazy_imports_filter(lambda importer, *_: importer.startswith("lipkern"))
sys.set_lazy_imports("all")
import torch
import lipkern

assert torch.ops.lipkern.langevin_step_ and torch.ops.lipkern.spectral_norms
model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Softsign())
optimizer = lipkern.optim.LangevinSGD(model.parameters(), sigma=0)
lipkern.Constraint(model, 0.125, 1).attach(optimizer)
model(torch.ones(3)).sum().backward()
optimizer.step()
print(round(lipkern.certify(model, torch.ones(1, 3), 1).upper, 4))
"""


@pytest.mark.skipif(not hasattr(sys, "set_lazy_imports"), reason="needs Python 3.15")
def test_lipkern_works_when_its_imports_are_lazy():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.stdout == "0.125\n", result.stderr
