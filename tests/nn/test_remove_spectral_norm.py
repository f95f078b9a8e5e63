"""`remove_spectral_norm` leaves a plain model with the same outputs."""

import pickle

import pytest
import torch
from spectral_norm_support import apply_torchs, make_pair, train
from support import randn
from torch import nn

from lipkern import Constraint
from lipkern.nn import remove_spectral_norm, spectral_norm


@pytest.mark.parametrize("leave_parametrized", [False, True])
def test_removal_leaves_a_plain_model(leave_parametrized):
    model, torchs = make_pair()
    train(model), train(torchs)
    parameters = set(model.parameters())
    with pytest.raises(ValueError, match=r"lipkern\.nn\.remove_spectral_norm\(model\)"):
        Constraint(model, 1.0, 1)
    remove_spectral_norm(model, leave_parametrized)
    head = torchs.eval().head
    expected = head.weight if leave_parametrized else head.parametrizations.weight.original
    torch.testing.assert_close(model.head.weight, expected)
    assert set(model.parameters()) == parameters
    assert b"lipkern" not in pickle.dumps(model)
    Constraint(model, 1.0, 1).project()


def make_tied_layers():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(4)))
    nn.init.normal_(model[0].weight)
    model[1].weight = model[2].weight = model[0].weight
    return model.eval()


@pytest.mark.parametrize("apply", [spectral_norm, apply_torchs])
@pytest.mark.parametrize("indices", [[0], [2], [0, 2], [0, 1, 2, 3]], ids=str)
@pytest.mark.parametrize("is_layerwise", [False, True])
def test_tied_layers_keep_their_outputs(apply, indices, is_layerwise):
    model, x = make_tied_layers(), randn(2, 6)
    parameters = set(model.parameters())
    layers = [apply(model[index]) for index in indices]
    expected = model(x)
    for module in layers if is_layerwise else [model]:
        remove_spectral_norm(module)
    torch.testing.assert_close(model(x), expected)
    assert parameters < set(model.parameters())
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_a_weight_that_is_also_a_buffer_or_shares_storage_keeps_its_value():
    model = make_tied_layers()
    weight, expected = model[0].weight, model[0].weight.detach().clone()
    model[1].weight = nn.Parameter(weight.detach().t())
    del model[2].weight
    model[2].register_buffer("weight", weight)
    remove_spectral_norm(spectral_norm(model, layers=[model[0]]))
    torch.testing.assert_close([model[1].weight.t(), model[2].weight], [expected] * 2)


def test_a_discarded_layer_does_not_count_as_a_tie():
    layer, discarded = nn.Linear(3, 3), nn.Linear(3, 3)
    discarded.weight = weight = layer.weight
    discarded.cycle = [discarded]
    del discarded
    assert remove_spectral_norm(spectral_norm(layer)).weight is weight


def test_unnormalised_weights_stay_tied():
    model = remove_spectral_norm(spectral_norm(make_tied_layers()), leave_parametrized=False)
    assert model[0].weight is model[1].weight is model[2].weight
    torch.testing.assert_close(model.state_dict(), make_tied_layers().state_dict())


def test_gpt2_keeps_its_embedding_and_its_logits():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=20, n_positions=4, n_embd=8, n_layer=1, n_head=2)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2, 3]])
    embedding = model.transformer.wte.weight.detach().clone()
    expected = spectral_norm(model)(tokens).logits
    torch.testing.assert_close(remove_spectral_norm(model)(tokens).logits, expected)
    torch.testing.assert_close(model.transformer.wte.weight, embedding)
