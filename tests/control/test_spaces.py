import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given
from hypothesis import strategies as st

import keel
from keel.control.actions import Actions
from keel.control.networks import Encoder
from keel.control.spaces import Layout
from toys import MIXED, NESTED, PICTURE, Anything, box, control, trainer

sizes = st.integers(1, 3)
leaves = st.one_of(
    st.builds(lambda shape: spaces.Box(-2, 3, tuple(shape)), st.lists(sizes, max_size=2)),
    st.builds(lambda low: box(low, np.inf), st.sampled_from([-np.inf, 4.0])),
    st.builds(lambda n, start: spaces.Discrete(n, start=start), sizes, st.integers(-2, 2)),
    st.builds(spaces.MultiDiscrete, st.lists(sizes, min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, sizes),
)
nested = st.recursive(
    leaves,
    lambda parts: (
        st.builds(spaces.Tuple, st.lists(parts, min_size=1, max_size=3))
        | st.builds(spaces.Dict, st.dictionaries(st.sampled_from(["a", "b", "0", "a.b"]), parts, min_size=1))
    ),
    max_leaves=6,
)


@given(nested)
def test_any_nesting_survives_flattening(space):
    space.seed(0)
    layout, value = Layout.of(space, "action"), space.sample()
    layout.flatten(value, flat := np.zeros(layout.size, np.float32))
    assert space.contains(back := layout.unflatten(flat))
    assert data_equivalence(spaces.flatten(space, back), spaces.flatten(space, value))


@given(nested, st.floats(-1e6, 1e6))
def test_any_output_gives_an_action_in_the_space(space, size):
    actions = Actions(layout := Layout.of(space, "action"))
    outputs = size * torch.randn(actions.outputs, generator=torch.Generator().manual_seed(0))
    assert space.contains(layout.unflatten(actions(actions.best(outputs)).numpy()))


def test_actions_keep_their_declared_order_and_units():
    actions = Actions(layout := Layout.of(MIXED, "action"))
    # The reals: throttle, throttle, brake, notch. Then the choices: gear, lights, lights.
    command = layout.unflatten(actions(torch.tensor([0.0, 7, 2, 0.2, 2, 1, 0])).numpy())
    expected = {"throttle": [3.5, 5], "gear": 3, "brake": [3], "lights": [1, 0], "notch": [5]}
    assert [(key, np.asarray(value).tolist()) for key, value in command.items()] == [*expected.items()]


def test_only_real_fields_are_standardised():
    layout = Layout.of(spaces.Dict([("gear", spaces.Discrete(3, start=5)), ("x", box(0, 2000))]), "observation")
    encoder, rows = Encoder(layout.fields, normalize=True), torch.tensor([[5.0, 998], [7, 1002]])
    encoder.observe(rows[:1])
    encoder.observe(rows[1:])
    assert encoder(rows).tolist() == [[-1, 1, 0, 0], [1, 0, 0, 1]]


@pytest.mark.parametrize("shape", [(20, 24, 3), (3, 20, 24), (20, 24), (4, 20, 24, 3), (2, 40, 40)])
def test_images_are_found_whichever_way_their_channels_lie(shape):
    layout = Layout.of(spaces.Box(0, 255, shape, np.uint8), "observation")
    vision = Encoder(layout.fields, normalize=True).images[0]
    assert vision.sides == ([40, 40] if 40 in shape else [20, 24])
    assert vision(torch.zeros(2, 5, layout.size)).shape == (2, 5, 256)


@pytest.mark.parametrize(
    ("method", "observation", "action"),
    [
        ("ppo", NESTED, MIXED),
        ("ppo_recurrent", PICTURE, spaces.MultiDiscrete([[2, 3], [4, 2]])),
        ("ppo", spaces.Discrete(4), box(-np.inf, np.inf, 2)),
        ("sac", PICTURE, spaces.Tuple([box(2, 5), box(-1, 0, 2)])),
        ("gsde", NESTED, box()),
        ("td3", NESTED, spaces.Box(0, 1, (2, 2))),
        ("dqn", PICTURE, spaces.Discrete(3, start=-1)),
        ("open_loop", NESTED, box(2, 5, 2)),
    ],
)
def test_trains_and_acts_on(method, observation, action):
    extra = {"rollout": 16, "envs": 2} if "ppo" in method else {} if method == "open_loop" else {"warmup": 40}
    run = keel.train(control(lambda: Anything(observation, action), method=method, **extra), quiet=True)
    assert action.contains(keel.load(run).act(observation.sample()))


def test_blackjack_trains():
    assert keel.load(keel.train(control("Blackjack-v1", rollout=8), quiet=True)).act((20, 5, 0)) in (0, 1)


def test_pixels_are_replayed_from_bytes_unchanged():
    with trainer(lambda: Anything(PICTURE, box()), method="sac", steps=3) as running:
        running.interval()
        replay = running.learner.replay
        assert torch.equal(replay.newest(1), running.collector.latest.rows)
        assert sum(block[0].nbytes for block in replay.state()["blocks"]) == 2 * 960 + 4 * (2 + 1 + 5)


@pytest.mark.parametrize("method", ["sac", "td3", "open_loop"])
@pytest.mark.parametrize("low", [-np.inf, 0, np.finfo(np.float32).min])
def test_squashing_asks_for_bounds(method, low):
    env = {"name": lambda: Anything(box(), box(low, np.inf))}
    with pytest.raises(keel.UserError, match=r"action lacks them.*env\.action_bounds"):
        keel.check(control(env, method=method))
    facts = keel.check(control(env | {"action_bounds": [-3, 3]}, method=method))
    assert facts["action"] == f"action (1 real, {max(low, -3):g} to 3)"


@pytest.mark.parametrize(
    ("method", "action", "message"),
    [
        ("sac", spaces.Discrete(2), "sac needs real actions"),
        ("dqn", box(), "dqn needs one Discrete action"),
        ("ppo", spaces.Dict({"say": spaces.Text(5)}), r"action\.say is Text"),
    ],
)
def test_refuses_what_a_method_cannot_do(method, action, message):
    with pytest.raises(keel.UserError, match=message):
        keel.check(control(lambda: Anything(box(), action), method=method))
