"""bench/report.py and plot.py, on JSON in pytest-benchmark's format."""

import json

import pytest
import report

MACHINE = {"cpu": "Z80", "gpu": None, "backend": "avx2", "threads": 2, "torch": "9", "python": "3"}
STEP_CASE = {"model": "mlp30", "norm": "linf", "method": "nearest"}
STEP_SECONDS = {"lipkern": 1e-3, "bare_adam": 2e-3, "loop + sort/loop": 9e-3, "loop + x": 4e-3}


def make_group(test, case, seconds, mode="eager", **extra_info):
    return [
        {
            "group": f"{test}[{'-'.join(case.values())}] {mode}",
            "params": case,
            "extra_info": {"implementation": name, "mode": mode, **extra_info},
            "stats": {"median": median, "iqr": 0.04 * median},
        }
        for name, median in seconds.items()
    ]


def write_run(path, benchmarks, datetime="2000", **machine):
    header = {"machine_info": MACHINE | machine, "commit_info": {"id": f"commit{datetime}"}}
    path.write_text(json.dumps(header | {"datetime": datetime, "benchmarks": benchmarks}))


def test_tables_come_from_the_data(tmp_path):
    write_run(tmp_path / "cpu.json", make_group("test_step", STEP_CASE, STEP_SECONDS))
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- table:cpu/step -->\nstale\n<!-- /table -->\nAfter\n")
    options = ["--data", str(tmp_path), "--page", str(page)]
    assert [report.main(options + flags) for flags in (["--check"], [], ["--check"])] == [1, 0, 0]
    text = page.read_text(encoding="utf-8")
    assert "| mlp30 | ℓ∞ | nearest | 1,000 ±2% | 4,000 ±2% (loop + x) | 4.00× | 0.50× |" in text
    assert text.startswith("Before\n") and text.endswith("After\n") and "stale" not in text


def test_a_later_run_replaces_its_groups_and_keeps_the_others(tmp_path):
    groups = [make_group("test_noise", {"model": x}, {"lipkern": 1e-3}) for x in "ab"]
    write_run(tmp_path / "cpu-z.json", groups[0] + groups[1])
    repeated = make_group("test_noise", {"model": "a"}, {"lipkern": 2e-3})
    write_run(tmp_path / "cpu-a.json", repeated, "2001", threads=999)
    tables = report.build_tables(tmp_path)
    assert tables["cpu/noise"].splitlines()[2:] == ["| a | 2,000 ±2% |", "| b | 1,000 ±2% |"]
    assert "| 2, 999 | torch 9, Python 3 | commit2001, commit2000 |" in tables["environments"]


def test_a_gpu_row_has_both_modes_and_names_what_is_omitted(tmp_path):
    case, omitted = {"model": "a"}, {"posteriors": "not installed"}
    eager = make_group("test_sampler", case, {"lipkern": 2e-5, "loop": 8e-5}, omitted=omitted)
    graph = make_group("test_sampler", case, {"lipkern": 1e-5}, "graph")
    write_run(tmp_path / "h100.json", eager + graph, gpu="H100")
    assert report.build_tables(tmp_path)["h100/sampler"].splitlines()[2:] == [
        "| a | eager<br>graph | 20.0 ±2%<br>10.0 ±2% | 80.0 ±2% (loop)<br>– | 4.00×<br>– |",
        "",
        "Omitted: posteriors (not installed).",
    ]


@pytest.mark.parametrize(
    ("test", "seconds", "expected"),
    [
        ("spectral_norm", {"plain": 1e-3, "lipkern": 2e-3, "hook": 5e-3}, "4,000 (hook) | 0.25 |"),
        ("spectral_norm", {"plain": 2e-3, "lipkern": 1e-3, "hook": 5e-3}, "3,000 (hook) |"),
        ("scaling", {"lipkern/1x": 1e-3, "lipkern/10x": 12e-3}, "| 12.00× |"),
        ("training", {"plain": 3, "lipkern/x": 1, "lipkern/first": 7}, "1,000 (25.0%) | 7.0 |"),
    ],
)
def test_tables_with_derived_columns(tmp_path, test, seconds, expected):
    write_run(tmp_path / "cpu.json", make_group(f"test_{test}", {"model": "a"}, seconds))
    assert report.build_tables(tmp_path)[f"cpu/{test}"].endswith(expected)


@pytest.mark.parametrize("text", ["", "{}"])
def test_a_file_in_another_format_is_named(tmp_path, capsys, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(SystemExit):
        report.main(["--data", str(tmp_path)])
    assert "other.json" in capsys.readouterr().err


@pytest.mark.extended
def test_the_plot_comes_from_the_data(tmp_path):
    plot = pytest.importorskip("plot")  # It requires matplotlib.
    write_run(tmp_path / "cpu.json", make_group("test_step", STEP_CASE, STEP_SECONDS))
    output = tmp_path / "plot.png"
    plot.main(["--data", str(tmp_path), "--output", str(output)])
    assert output.read_bytes().startswith(b"\x89PNG")


def test_committed_tables_are_up_to_date():
    assert report.main(["--check"]) == 0
