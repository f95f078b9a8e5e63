"""Which parameters of transformers, recurrent networks and adapters the keys reach."""

import re
from collections import OrderedDict

import pytest
import torch
from oracles import compute_true_norm, randomize_parameters
from support import INF, assert_same, parse_table_rows, randn
from torch import nn
from torch.nn.utils import parametrizations

from lipkern import Constraint

pytestmark = pytest.mark.filterwarnings("error:lipkern cannot cap")

BLOCK = {f"block.{x}" for x in ("linear1", "linear2")} | {
    f"block.self_attn.{x}_proj" for x in ("q", "k", "v", "out")
}
GAINS = {"block.norm1", "block.norm2"}


def make_transformer():
    layers = OrderedDict(
        embed=nn.Embedding(9, 4), block=nn.TransformerEncoderLayer(4, 2, 8), head=nn.Linear(4, 9)
    )
    model = randomize_parameters(nn.Sequential(layers))
    model.head.weight, model.scale = model.embed.weight, nn.Parameter(randn(4))
    return model


@pytest.mark.parametrize(
    ("max_norm", "expected"),
    [
        (1.0, BLOCK),
        ({"block.*": 1}, BLOCK),
        ({nn.Module: 1}, BLOCK),
        ({nn.Module: 1, "head": 1}, BLOCK | {"head"}),
        ({"*norm?": 1}, GAINS),
        ({nn.LayerNorm: 1, "block.norm1": None}, {"block.norm2"}),
        ({nn.Embedding: 1, "head": 1}, {"embed", "head"}),
        ({"*.norm1.weight": 1, "scale": 1}, {"block.norm1", "scale"}),
        ({"*1.bias": 1, "block.norm1": None}, {"block.linear1.bias"}),
        ({"block.*": 1, "*.k_proj": None}, BLOCK - {"block.self_attn.k_proj"}),
        ({"*.in_proj_weight": 1}, {f"block.self_attn.{x}_proj" for x in "qkv"}),
        ({"block.self_attn": 1, "*.v_proj": 2}, {f"block.self_attn.{x}_proj" for x in "qkv"}),
    ],
)
def test_what_each_key_reaches(max_norm, expected):
    assert set(Constraint(make_transformer(), max_norm, 1).norms()) == expected


def test_the_names_of_the_norms_are_keys():
    model = nn.ModuleList([make_transformer(), nn.GRU(3, 3)])
    caps = {name: norm / 2 for name, norm in Constraint(model, 1.0, 1).norms().items()}
    constraint = Constraint(model, caps, 1)
    constraint.project()
    assert constraint.norms() == pytest.approx(caps, rel=1e-5)


def test_every_uncapped_parameter_but_the_biases_is_listed():
    model = make_transformer()
    parametrizations.weight_norm(model.block.norm2)
    model.other = parametrizations.weight_norm(nn.Bilinear(2, 2, 2))
    rows = parse_table_rows(Constraint(model, 1.0, 1))
    assert {name: row[1] for name, row in rows.items() if len(row) == 2} == {
        "left alone": "reason",
        "scale": "unknown module type",
        "embed.weight": "no key names it",
        "block.norm1.weight": "no key names it",
        "block.norm2.weight": "no key names it",
        "head.weight": "tied to 'embed', which no key names",
        "other.weight": "parametrised",
    }
    rows = parse_table_rows(Constraint(model, {"*.q_proj": 1, "block.norm1": 1}, 1))
    assert rows["block.self_attn.k_proj"][1] == "no key matches"
    assert rows["block.norm1"][-1] == "the gain only, not the normalisation"


def test_an_unknown_module_as_a_key_names_its_parameters():
    model = nn.Sequential(nn.Linear(2, 2), nn.Bilinear(2, 2, 2))
    with pytest.raises(ValueError, match=r"parameters can be named: '1\.weight', '1\.bias'"):
        Constraint(model, {"1": 1}, 1)
    with pytest.raises(TypeError, match="register_layer"):
        Constraint(model, {nn.Bilinear: 1}, 1)


def test_a_parametrised_gate_is_an_error_that_gives_the_remedy():
    model = parametrizations.spectral_norm(nn.LSTM(3, 3), "weight_hh_l0")
    with pytest.raises(ValueError, match=r"remove_spectral_norm.*\(module, 'weight_hh_l0'\)"):
        Constraint(model, 1.0, 1)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_format_1_state_loads_into_a_constraint_that_reaches_more_layers(is_frozen):
    """Release 0.1 capped the linear layers, the tied head among them."""
    names = ["block.self_attn.out_proj", "block.linear1", "block.linear2", "head"]
    layers = {name: {"counts": torch.tensor([i, 7])} for i, name in enumerate(names)}
    (model := make_transformer()).head.requires_grad_(not is_frozen)
    constraint = Constraint(model, 1.0, 1)
    constraint.load_state_dict({"format": 1, "p": 1.0, "layers": layers})
    state = constraint.state_dict()
    assert_same([state["layers"][name] for name in names[:3]], list(layers.values())[:3])
    assert state["layers"]["block.self_attn.q_proj"]["counts"].tolist() == [0, 0]

    del layers["block.linear1"], state["layers"]["block.self_attn.q_proj"]
    for incomplete in ({"format": 1, "p": 1.0, "layers": layers}, state):
        with pytest.raises(ValueError, match="lacks"):
            constraint.load_state_dict(incomplete)


def make_gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=8, n_layer=2, n_head=2, vocab_size=11)
    return transformers.GPT2LMHeadModel(config)


def test_a_number_caps_gpt2s_blocks_and_not_its_embedding():
    model = make_gpt2()
    embedding = model.transformer.wte.weight.clone()
    constraint = Constraint(model, 0.01, INF)
    constraint.project()
    assert len(constraint.norms()) == 8
    matrix = model.transformer.h[1].mlp.c_fc(torch.eye(8)).T
    assert compute_true_norm(matrix, INF) == pytest.approx(0.01, rel=1e-5)
    assert_same(model.transformer.wte.weight, embedding)


def test_a_fresh_lora_adapter_takes_relative_caps_and_the_table_warns_of_the_merge():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(make_gpt2(), config)
    rows = parse_table_rows(Constraint(model, 1.0, 1))
    notes = [row[-1] for name, row in rows.items() if re.search("lora_[AB]", name)]
    assert notes == ["one LoRA factor: the merged weight is not capped"] * 4

    constraint = Constraint(model, 1.0, 1, relative=True)
    factor = next(x for name, x in model.named_parameters() if "lora_B" in name)
    factor.data.fill_(5)
    constraint.project()
    assert (factor == 5).all()
    assert all("lora_A" in name for name in constraint.norms())
    assert str(constraint).count("relative to its norm of 0") == 2


def test_patterns_on_recurrent_layers():
    def list_names(pattern):
        model = nn.Sequential(nn.Linear(2, 2), nn.GRUCell(2, 2))
        return list(Constraint(model, {pattern: 1}, 1).norms())

    assert list_names("*weight*") == ["0", *list_names("1.*")]
    assert len(list_names("1.*")) == 6
    assert list_names("*.new") == ["1.weight_ih.new", "1.weight_hh.new"]


def test_unfreezing_a_parametrised_layer_is_an_error():
    frozen = parametrizations.weight_norm(nn.Linear(2, 2)).requires_grad_(False)
    constraint = Constraint(nn.Sequential(nn.Linear(2, 2), frozen), 1.0, 1)
    constraint.project()
    frozen.requires_grad_()
    with pytest.raises(ValueError, match="layer '1' is computed"):
        constraint.project()
