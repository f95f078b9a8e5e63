"""Random sequences of calls, writes, loads, interruptions and mode changes, beside torch's.

Each action takes a model and a random generator, and returns the tensors to compare. Both models
get generators with the same seed, so they make the same choices.
"""

import contextlib
import copy
import functools
import random

import pytest
import torch
from spectral_norm_support import make_input, make_pair
from support import best_backends, extend_cases, randn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

ACTION_COUNT = 60
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.bfloat16: 0.1}


def choose_layer(model, generator):
    return generator.choice([x for x in model.modules() if parametrize.is_parametrized(x)])


def perturb(tensor, generator):
    """Keeps uᵀ W v away from 0, where rounding errors would be amplified."""
    noise = randn(*tensor.shape, seed=generator.randrange(8)).to(tensor)
    return tensor.detach() * generator.uniform(0.7, 1.4) * (1 + 0.1 * noise)


def run_forward(model, generator, wrapper=None):
    x = make_input(model, generator.randrange(8)).requires_grad_()
    function = functools.partial(model, uses_spare=generator.random() < 0.5)
    return x, wrapper(function, x) if wrapper else function(x)


def run_passes(model, generator, wrapper=None):
    outputs = [run_forward(model, generator, wrapper)[1] for _ in range(generator.randint(1, 2))]
    if torch.is_grad_enabled():
        sum(outputs).square().sum().backward()
    return outputs


def run_in_context(model, generator):
    with generator.choice([torch.no_grad, torch.inference_mode, parametrize.cached])():
        return run_passes(model, generator)


def run_autocast(model, generator):
    autocast = torch.autocast(make_input(model).device.type, torch.bfloat16)
    return run_passes(model, generator, autocast(lambda function, x: function(x)))


def run_checkpoint(model, generator):
    wrapper = functools.partial(checkpoint, use_reentrant=generator.random() < 0.5)
    return run_passes(model, generator, wrapper)


def run_gradient_penalty(model, generator):
    x, output = run_forward(model, generator)
    inputs = [x, model.shared.parametrizations.weight.original]
    gradients = torch.autograd.grad(output.sum(), inputs, create_graph=True)
    sum(gradient.square().sum() for gradient in gradients).backward()
    return gradients


def read_weight(model, generator):
    return [choose_layer(model, generator).weight]


def write_tensor(model, generator):
    layer = choose_layer(model, generator)
    chain = layer.parametrizations.weight
    tensor = generator.choice([chain.original, chain.original, chain[0]._u, chain[0]._v])
    value, weight = perturb(tensor, generator), perturb(chain.original, generator)
    writes = [
        lambda: tensor.detach().copy_(value),
        lambda: tensor.data.copy_(value),
        lambda: setattr(tensor, "data", value),
        lambda: setattr(layer, "weight", weight),
        lambda: setattr(chain, "original", torch.nn.Parameter(weight)),
    ]
    generator.choice(writes)()


def load_state(model, generator):
    state = model.state_dict()
    state |= {key: perturb(x, generator) for key, x in state.items() if "parametrizations" in key}
    model.load_state_dict(state, assign=generator.random() < 0.5)


def set_mode(model, generator):
    generator.choice([model, choose_layer(model, generator)]).train(generator.random() < 0.6)


def convert_model(model, generator):
    memory_format = generator.choice([torch.contiguous_format, torch.channels_last])
    model.to(generator.choice([torch.float32, torch.float64]), memory_format=memory_format)


def raise_interrupt(model, generator):
    raise KeyboardInterrupt


def run_with_inner_action(model, generator):
    """Performs another action before one layer of a forward pass."""
    action = generator.choice([write_tensor, write_tensor, load_state, set_mode, raise_interrupt])
    layer = choose_layer(model, generator)
    hook = layer.register_forward_pre_hook(lambda *_: action(model, generator))
    with hook, contextlib.suppress(KeyboardInterrupt):
        output = run_forward(model, generator)[1]
        try:
            output.sum().backward()
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
            model.zero_grad()
        return [output]


ACTIONS = [
    *(run_passes, run_in_context, run_autocast, run_checkpoint, run_gradient_penalty, read_weight),
    *(write_tensor, load_state, set_mode, convert_model, *[run_with_inner_action] * 3),
]


def perform_action(action, model, seed):
    """Returns the outputs, the gradients and the state, each by name."""
    model.zero_grad()
    outputs = dict(enumerate(action(model, random.Random(seed)) or ()))
    weights = {key: x for key, x in model.named_parameters() if "original" in key}
    gradients = {key: x.grad for key, x in weights.items() if x.grad is not None}
    return outputs, gradients, model.state_dict()


@best_backends
@pytest.mark.parametrize("seed", extend_cases(range(24), default_count=6))
def test_a_random_sequence_agrees_with_torchs(device, seed):
    generator, history = random.Random(seed), []
    models = make_pair(device, n_power_iterations=1 + seed % 2)
    for _ in range(ACTION_COUNT):
        if generator.random() < 0.05:
            models = copy.deepcopy(models)
        action, action_seed = generator.choice(ACTIONS), generator.random()
        history.append(action.__name__)
        results = [perform_action(action, model, action_seed) for model in models]
        dtype = make_input(models[0]).dtype
        is_autocast = action is run_autocast and dtype == torch.float32
        tolerance = TOLERANCES[torch.bfloat16 if is_autocast else dtype]
        for actual, expected in zip(*results, strict=True):
            assert actual.keys() == expected.keys(), history
            for key, value in expected.items():
                assert actual[key].dtype == value.dtype, (key, history)
                assert actual[key].requires_grad == value.requires_grad, (key, history)
                error, scale = (x.double().norm() for x in (actual[key] - value, value))
                assert error <= tolerance * (scale + 0.1), (key, history)
        if dtype != torch.float64:  # Its rounding errors must not reach a later float64 action.
            for key, value in results[0][2].items():
                value.data.copy_(results[1][2][key])
