import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bench import flat, on_bench, quick, setting, shaken, update
from gymnasium import spaces
from toys import Anything, Counter

import tether
from benchmarks.tasks import Recall
from tether.algorithms.parts.on_policy import prepare_batch
from tether.envs.gymnasium_spaces import describe
from tether.policy.controller import Controller
from tether.policy.networks.encoders import _channels_last, _patches
from tether.policy.policy import Policy
from tether.spaces import Observation


def random_space(rng, depth, acting):
    kind, shape = rng.integers(6 if depth else 4), tuple(rng.integers(1, 3, rng.integers(0, 3)).tolist())
    if kind == 0:
        dtype = rng.choice(["float32", "float64", "float16", "int16", "uint8"])
        low = rng.integers(0, 5, shape) + (0.1 if dtype.startswith("float") else 0)
        high = np.where(rng.random(shape) < 0.3, np.inf, low + 3) if dtype.startswith("float") else low + 3
        return spaces.Box(np.asarray(low, dtype), np.asarray(high, dtype), shape, np.dtype(dtype))
    if kind == 1:
        return spaces.Discrete(rng.integers(1, 5), start=rng.integers(-2, 3))
    if kind == 2:
        return spaces.MultiDiscrete(rng.integers(1, 4, shape or 1), start=rng.integers(-2, 3, shape or 1))
    if kind == 3:
        return (
            spaces.MultiBinary(shape or 2) if acting or rng.random() < 0.6 else spaces.Box(0, 255, (7, 9, 2), np.uint8)
        )
    children = [random_space(rng, depth - 1, acting) for _ in range(rng.integers(1, 4))]
    return spaces.Tuple(children) if kind == 4 else spaces.Dict(dict(zip("zam", children, strict=False)))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_every_action_is_in_a_randomly_built_space(seed, tmp_path):
    rng = np.random.default_rng(seed)
    observations, actions = random_space(rng, 2, acting=False), random_space(rng, 2, acting=True)
    network = tether.Network(hidden=(4,), memory=[None, 3][seed % 2], initial_spread=1.5)
    if seed < 4:
        algorithm = [tether.PPO(epochs=1), tether.TRPO(critic_epochs=1), tether.NPG(), tether.A2C(optimiser="sgd")][
            seed
        ]
        env = Anything(observations, actions, reward=lambda action: spaces.flatten(actions, action).sum())
        quick(env, algorithm, envs=1, steps=24, network=network, out=tmp_path)
        # One more step keeps the reset of the first inspection apart from that of training.
        assert len(env.taken) == 24 + 1
        policy = tether.load(tmp_path)
    else:
        described = describe(observations, actions)
        policy = Policy(Controller.create(rng, described, network), described, network)
    observations.seed(seed)
    assert all(actions.contains(policy.act(observations.sample(), sample=True)) for _ in range(30))


def test_a_discrete_space_that_starts_below_zero_is_seen_and_encoded_as_three_values():
    space = spaces.Discrete(3, start=-1)
    env = Anything(space, space)
    with on_bench(env, tether.PPO(rollout=60), envs=1) as bench:
        bench.collect()
        codes = bench.state.controller.actor.torso.encoder(Observation((np.array([-1, 0, 1]),)))
    assert set(env.taken) == {-1, 0, 1}
    np.testing.assert_array_equal(codes, np.eye(3))


def test_a_table_of_choices_gets_every_valid_value():
    env = Anything(action_space=spaces.MultiDiscrete([[2, 3], [4, 5]]))
    setting(env, tether.PPO(rollout=100), envs=1)
    assert np.max(env.taken, 0).tolist() == [[1, 2], [3, 4]]


def test_a_wide_range_is_explored_and_its_best_value_learned_beside_an_unbounded_action():
    space = spaces.Box(np.float32([-np.inf, 0]), np.float32([np.inf, 100]))
    env = Anything(action_space=space, reward=lambda a: -abs(a[1] - 70) - abs(a[0] - 2), length=1)
    run = quick(env, tether.TRPO(rollout=128, critic_epochs=1), envs=1, steps=6000)
    early = np.array(env.taken[:128])
    assert early[:, 1].min() < 10 and early[:, 1].max() > 90
    assert run.policy.act(np.zeros(1))[1] == pytest.approx(70, abs=2)
    assert 0 < run.metrics[-1]["spread"] < 0.6 * run.metrics[0]["spread"]


def test_the_raw_sample_is_scored_while_the_environment_gets_a_legal_action():
    env, algorithm = (
        Anything(action_space=spaces.Box(-0.1, 0.1, (2,))),
        tether.PPO(rollout=64, learning_rate=0, clip=1e-5),
    )
    learner, rollout = setting(env, algorithm, envs=1, network=tether.Network(hidden=(4,), initial_spread=1.5))
    assert np.abs(rollout.action).max() > 2
    np.testing.assert_allclose(env.taken[-64:], 0.1 * np.clip(rollout.action[:, 0], -1, 1), atol=1e-7)
    assert update(algorithm, learner, rollout)[1].clipped_share == 0


def five_of_2000(env):
    mask = np.zeros(2000, bool)
    mask[[7, *env.np_random.choice(np.arange(8, 2000), 4, replace=False)]] = True
    return mask


@pytest.mark.parametrize(
    "algorithm", [tether.PPO(entropy_weight=0.01, learning_rate=0.01), tether.TRPO(entropy_weight=0.01)]
)
@pytest.mark.slow
def test_the_paying_action_is_learned_among_2000_mostly_masked(algorithm):
    env = Anything(action_space=spaces.Discrete(2000), reward=lambda a: float(a == 7), mask=five_of_2000, length=1)
    run = quick(env, type(algorithm)(**{**vars(algorithm), "rollout": 64}), envs=1, steps=1024, eval_episodes=20)
    assert run.evaluation.mean_return == 1
    assert run.metrics[0]["entropy"] <= np.log(5) + 1e-5
    assert run.policy.act(np.zeros(1), mask=np.arange(2000) == 99) == 99
    with pytest.raises(tether.TetherError, match="trained with action masks"):
        run.policy.act(np.zeros(1))


@pytest.mark.parametrize(
    "mask", [[0, 1, 0, 0, 1], (np.array([0, 1]), np.array([0, 0, 1])), {"gears": ([0, 1], [0, 0, 1])}]
)
def test_a_mask_for_several_choices_may_be_flat_or_nested(mask):
    space = spaces.Dict({"dial": spaces.Box(-1, 1, (1,)), "gears": spaces.MultiDiscrete([2, 3])})
    env = Anything(action_space=space, mask=lambda env: mask)
    setting(env, tether.PPO(rollout=20), envs=1)
    assert {tuple(action["gears"]) for action in env.taken} == {(1, 2)}


def test_an_empty_mask_is_an_error_in_mid_episode_and_harmless_at_its_end():
    def empty_at(step):
        return lambda: Anything(mask=lambda env: np.full(2, env.time != step), reward=float)

    with pytest.raises(tether.TetherError, match=r"step 3 .*no legal action"):
        quick(empty_at(3))
    assert quick(empty_at(5), max_episode_steps=5).metrics[-1]["loss"] is not None


def test_identical_episodes_get_identical_distributions_with_memory():
    algorithm, network = tether.PPO(rollout=12), tether.Network(hidden=(4,), memory=3, unroll=4)
    with on_bench(lambda: Counter(length=6), algorithm, network=network, envs=1) as bench:
        bench.change(lambda actor: actor, shaken(bench.state.controller.actor))
        rollout, state = bench.collect(), bench.state.learner.algorithm_state
        state = state._replace(critic=shaken(state.critic))
    assert np.abs(rollout.memory[1:6]).min() > 0
    np.testing.assert_array_equal(rollout.memory[:6], rollout.memory[6:])
    studied = jax.jit(
        lambda: prepare_batch(state, rollout, bench.setup.plan.algorithm, bench.state.learner.objective)
    )()
    learning = np.asarray(studied.old_distribution.log_probs).swapaxes(0, 1).reshape(12, 2)
    actor = state.controller.actor
    collecting = actor.step(rollout.observation, rollout.memory)[0].log_probs
    np.testing.assert_allclose(learning, collecting.reshape(12, 2), atol=1e-6)
    np.testing.assert_allclose(studied.samples.values(state.model), studied.samples.value, atol=1e-6)


@pytest.mark.slow
def test_a_cue_is_recalled_through_masks_and_forgotten_at_reset():
    network = tether.Network(hidden=(16,), memory=16)
    run = quick(
        Recall,
        tether.TRPO(rollout=96, critic_epochs=2, max_kl=0.01, gae_lambda=0.95, damping=0.005),
        steps=20_000,
        network=network,
        eval_episodes=40,
    )
    assert run.evaluation.mean_return >= 0.9
    for cue in range(4):
        run.policy.reset()
        for observation in (cue, 4, 4, 4, 4):
            run.policy.act(observation, mask=np.arange(200) == 0)
        assert run.policy.act(5, mask=np.arange(200) >= 196) == 196 + cue


@pytest.mark.parametrize(("shape", "channels"), [((9, 8, 3), 3), ((3, 9, 8), 3), ((9, 8), 1), ((2, 9, 8, 3), 6)])
def test_images_are_found_in_any_layout_and_stay_bytes(shape, channels):
    described = describe(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2))
    assert described.observation[0].kind == "image" and described.blank((5,)).parts[0].dtype == np.uint8
    assert _channels_last(np.zeros((5, *shape))).shape == (5, 9, 8, channels)


@pytest.mark.parametrize("stride", [2, 4])
def test_patches_are_the_windows_of_a_strided_convolution(stride):
    image = np.random.default_rng(0).random((9, 12, 2), np.float32)
    padded, patches = np.pad(image, [(stride // 2, 9), (stride // 2, 9), (0, 0)]), _patches(image[None], stride)[0]
    for row, column in np.ndindex(-(-9 // stride), 12 // stride):
        window = padded[row * stride :, column * stride :][: 2 * stride, : 2 * stride]
        np.testing.assert_array_equal(np.sort(patches[row, column]), np.sort(window, None))


SECRET = spaces.Dict({"seen": spaces.Box(-1, 1, (2,)), "secret": spaces.Box(-1, 1, (3,))})


class Own(eqx.Module):
    layers: eqx.nn.MLP

    def __init__(self, seed, width=5):
        self.layers = eqx.nn.MLP(2, 4, width, 1, activation=jnp.tanh, key=jax.random.key(seed))

    def __call__(self, observation):
        assert list(observation) == ["seen"]
        return self.layers(observation["seen"])


def test_an_own_encoder_is_trained_and_loaded_and_critic_inputs_are_never_needed(tmp_path):
    network = tether.Network(hidden=(4,), encoder=(given := Own(0)), critic_only=["secret"])
    before = flat(eqx.filter(given, eqx.is_array))
    with on_bench(lambda: Anything(SECRET), tether.PPO(), network=network) as bench:
        assert bench.state.learner.algorithm_state.critic.torso.encoder.size == 4 + 3
    run = quick(lambda: Anything(SECRET, spaces.Box(-1, 1, (1,)), reward=sum), network=network, out=tmp_path)
    np.testing.assert_array_equal(flat(eqx.filter(given, eqx.is_array)), before)
    assert np.abs(flat(run.policy.controller.actor.torso.encoder) - before).max() > 1e-4
    seen = {"seen": np.ones(2)}
    assert tether.load(tmp_path, encoder=Own(1)).act(seen) == run.policy.act({**seen, "secret": np.ones(3)})
    shipped_to = Anything(spaces.Dict({"seen": SECRET["seen"]}), spaces.Box(-1, 1, (1,)))
    assert tether.evaluate(run.policy, shipped_to, episodes=1).lengths == [5]
    with pytest.raises(tether.TetherError, match=r"your own encoder, 'Own'"):
        tether.load(tmp_path)
    with pytest.raises(tether.TetherError, match="another encoder"):
        tether.load(tmp_path, encoder=Own(1, width=6))
    with pytest.raises(tether.TetherError, match="Did you mean secret"):
        quick(lambda: Anything(SECRET), network=tether.Network(critic_only=["secrets"]))


@pytest.mark.parametrize(
    "space", [spaces.Text(5), spaces.Sequence(spaces.Discrete(2)), spaces.Graph(SECRET["seen"], None)]
)
def test_a_space_that_cannot_be_learned_on_is_refused_by_its_path(space):
    with pytest.raises(tether.TetherError, match=r"observation\['a'\]\[1\] is a .*TransformObservation"):
        quick(lambda: Anything(spaces.Dict({"a": spaces.Tuple([spaces.Discrete(2), space])})))
