"""`pytest bench` in a subprocess, on the smallest cases."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import report

pytestmark = pytest.mark.extended

ROOT = Path(__file__).parents[2]
INTERRUPTING_PLUGIN = """
def pytest_runtest_call(item):
    if "test_noiseless" in item.name:
        raise KeyboardInterrupt
"""


def run_python(*arguments, module_directory=ROOT / "bench"):
    environment = {key: value for key, value in os.environ.items() if "PYTEST" not in key}
    environment["PYTHONPATH"] = os.pathsep.join(
        [str(module_directory), *filter(None, [os.getenv("PYTHONPATH")])]
    )
    environment["LIPKERN_COMMIT"] = "abc123"
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_an_interrupted_run_is_saved_reported_and_compared(tmp_path):
    pytest.importorskip("pytest_benchmark")
    (tmp_path / "interrupt.py").write_text(INTERRUPTING_PLUGIN)
    path = tmp_path / "cpu.json"

    def run_benchmarks(*arguments):
        options = ["--baselines=*loop", "--benchmark-max-time=0", "--benchmark-min-rounds=2"]
        options += ["-pno:cacheprovider", f"--benchmark-storage={tmp_path / 'storage'}"]
        return run_python("-m", "pytest", "bench", *options, *arguments, module_directory=tmp_path)

    selection = (
        "test_step[mlp30-linf-nearest] or test_l2[mlp30-1-4] or test_host_project[l1-rescale]"
        " or test_sampler[mlp30-SGHMC] or test_noiseless[mlp30-SGD]"
    )
    result = run_benchmarks("-k", selection, "-pinterrupt", f"--benchmark-json={path}")
    assert result.returncode == pytest.ExitCode.INTERRUPTED, result.stdout
    text = path.read_text()
    assert str(ROOT) not in text and json.dumps(platform.node()) not in text
    document = json.loads(text)
    assert document["commit_info"] == {"id": "abc123"}
    entries = {entry["name"]: entry for entry in document["benchmarks"]}
    group = "test_step[mlp30-linf-nearest]"
    labels = ["lipkern", "bare_adam", "baseline_1", "baseline_2"]
    assert {x for x in entries if entries[x]["group"] == group} == {f"{group} {x}" for x in labels}
    stats = entries[f"{group} lipkern"]["stats"]
    assert stats["rounds"] == 2 and "data" not in stats
    tables = report.build_tables(tmp_path)
    assert list(tables)[1:] == ["cpu/step", "cpu/l2", "cpu/sampler", "cpu/host_project"]

    # No real call is as fast as the stored one, so this is a regression on any machine.
    stats["median"] = 1e-12
    path.write_text(json.dumps(document | {"benchmarks": [entries[f"{group} lipkern"]]}))
    options = [f"--benchmark-compare={path}", "--benchmark-compare-fail=median:50%"]
    result = run_benchmarks("-k", group, "--benchmark-autosave", *options)
    assert result.returncode != 0
    assert f"{group} lipkern" in result.stderr.partition("Performance has regressed")[2]
    assert len(list((tmp_path / "storage").glob("*/0001_*.json"))) == 1


CAPTURE_PROGRAM = """
import pytest, torch
from cuda_graphs import capture_graph, is_synchronizing

torch.cuda.set_stream(torch.cuda.Stream())
x = torch.zeros(8, device="cuda")
earlier_replay = capture_graph(x.normal_)
assert is_synchronizing(lambda: x.sum().item()) and not is_synchronizing(x.normal_)
with pytest.raises(RuntimeError):
    capture_graph(lambda: (x.normal_() + 1).sum().item())
for draw in (x.normal_, earlier_replay, capture_graph(x.normal_)):
    previous = x.clone()
    draw()
    assert not torch.equal(x, previous)
"""


@pytest.mark.gpu
def test_an_invalidated_capture_leaves_the_generator_and_later_captures_working():
    result = run_python("-c", CAPTURE_PROGRAM)
    assert result.returncode == 0, result.stderr
