"""`python -m lipkern bench`."""

import json

import pytest
import torch
from torch import nn

import lipkern
from lipkern._bench import overhead
from lipkern._bench.models import MODELS
from lipkern._cli.main import main


def build_small_model():
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(100, 30)]
    return nn.Sequential(*layers), torch.randn(3, 2, 5, 5)


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(5, 4), nn.LSTM(4, 4)
        self.block = nn.TransformerEncoderLayer(4, 2, 8)
        self.head = pytest.importorskip("transformers.pytorch_utils").Conv1D(3, 4)

    def forward(self, tokens):
        return self.head(self.block(self.lstm(self.embed(tokens))[0]))


@pytest.mark.extended
def test_it_measures_attention_recurrent_and_transposed_layers(monkeypatch):
    def time_calls(calls, *_, **__):
        return {name: (call(), 1.0)[1] for name, call in calls.items()}

    monkeypatch.setattr(overhead, "time_calls", time_calls)
    tokens = torch.tensor([[1, 2], [3, 4]])
    assert len(overhead.measure_overhead(Sequence(), tokens, "Adam", "nearest", tokens.device)) == 5


@pytest.mark.parametrize(("flags", "method"), [([], "nearest"), (["--method=rescale"], "rescale")])
def test_reports_times_and_shares_for_a_users_model(monkeypatch, tmp_path, capsys, flags, method):
    seconds, methods = {"forward and backward": 6, "lipkern": 2, "loop": 9, "power/loop": 9}, set()

    def time_calls(calls, *_, **__):
        for call in calls.values():
            call()
            if isinstance(owner := getattr(call, "__self__", None), lipkern.Constraint):
                methods.add(owner.method)
        return {name: seconds.get(name, 4) for name in calls}

    monkeypatch.setattr(overhead, "time_calls", time_calls)
    flags = [*flags, "--json", str(tmp_path / "out.json")]
    assert main(["bench", f"{__name__}:build_small_model", *flags]) == 0
    assert methods == {method}
    rows = {row["part"]: row for row in json.loads((tmp_path / "out.json").read_text())["seconds"]}
    assert rows["optimiser step"]["lipkern_share"] == 2 / 8
    assert rows["l1 projection"]["lipkern_share"] == 2 / 10
    assert rows["linf projection"]["torch_share"] == 4 / 14
    assert rows["l2 projection"]["torch"] == 9
    assert "20.00%" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["resnet21"], "resnet20"),
        (["no_such_module:model"], "no_such_module"),
        (["math:no_such_function"], "no_such_function"),
        (["torch.nn:ReLU"], "must return (model, input)"),
        (["mlp30", "--batch", "0"], "positive"),
        (["mlp30", "--json", "no/such/out.json"], "no directory"),
    ],
)
def test_bad_arguments_name_the_cause(arguments, cause, capsys):
    assert main(["bench", *arguments]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "count"),
    [("resnet50", 25_557_032), ("mobilenet_v2", 3_504_872), ("resnet20", 272_474)],
)
def test_models_have_their_published_sizes(name, count):
    with torch.device("meta"):
        model = MODELS[name].build()
        assert len(model(torch.empty(2, *MODELS[name].input_shape[1:]))) == 2
    assert sum(p.numel() for p in model.parameters()) == count
