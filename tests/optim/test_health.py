"""Each figure of `health` against float64 NumPy, and the spike rules for the loss and the update."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxstats as js
from tests.helpers import NAN, assert_close, assert_same, run_steps


def examined(tx, params, *grads):
    step = jax.jit(tx.update)
    state = tx.init(params)
    for each in grads:
        updates, state = step(each, state, params)
    return js.telemetry(state).health, updates, state


def test_each_figure_against_numpy():
    rng, eps = np.random.default_rng(0), 1e-3
    shapes = {"stack": (3, 20, 130), "vector": (200,)}
    params = {name: rng.normal(size=shape).astype("f") for name, shape in shapes.items()}
    params["vector"] = params["vector"].astype(jnp.bfloat16)
    grads = [
        {
            name: (2 ** rng.uniform(-45, 18, shape) * rng.choice([-1, 0, 1], shape)).astype("f")
            for name, shape in shapes.items()
        }
        for _ in range(2)
    ]
    inner = optax.chain(optax.scale_by_rms(0.9, eps, eps_in_sqrt=False), optax.trace(0.5), optax.scale(-1e-3))
    tx = js.guard(inner, scaler=js.GradScaler(64.0), layers={"stacked": "stack"}, health=js.Health(1))
    found, updates, _ = examined(tx, params, *grads)

    def rows(tree):
        return [np.asarray(x, np.float64).ravel() for x in (*tree["stack"], tree["vector"])]

    for i, (p, new, u, raw, old) in enumerate(
        zip(*map(rows, (params, optax.apply_updates(params, updates), updates, grads[1], grads[0])), strict=True)
    ):
        g, edges = raw / 64, [0, *2.0 ** np.arange(-41, 16, 4), np.inf]
        nu = 0.09 * (old / 64) ** 2 + 0.1 * g**2
        known = nu > 1.2e-38
        first, second = (np.linalg.norm((np.sqrt(nu) / (np.sqrt(0.9 * n * nu) + eps))[known]) for n in (1, 4))
        expected = {
            "param_norm": np.linalg.norm(p),
            "change_norm": np.linalg.norm(new - p),
            "update_ratio": np.linalg.norm(new - p) / np.linalg.norm(p),
            "rounded_share": np.mean((new == p)[u != 0]),
            "zero_share": np.mean(raw == 0),
            "exponents": np.histogram(np.abs(raw[raw != 0]), edges)[0],
            "second_moment": nu[known].mean(),
            "gradient_to_moment": (g[known] ** 2 / nu[known]).mean(),
        }
        for name, value in expected.items():
            np.testing.assert_allclose(getattr(found, name)[i], value, 1e-3, err_msg=name)
        assert found.eps_share[i] == pytest.approx(2 - first / second, abs=1e-3)
        for dtype in (jnp.float16, jnp.float8_e5m2, jnp.float8_e4m3fn):
            cast = raw[raw != 0].astype("f").astype(dtype).astype("f") if dtype != jnp.float16 else None
            with np.errstate(over="ignore"):
                cast = raw[raw != 0].astype(np.float16) if cast is None else cast
            assert found.lost_share(dtype)[i] == pytest.approx(np.mean((cast == 0) | ~np.isfinite(cast)), abs=0.03)
    assert (found.step, found.loss_scale, found.optimizer_is_finite.all()) == (2, 64, True)
    assert found.best_loss_scale() == 4 and np.isnan(found.noise_scale)


@pytest.mark.parametrize(
    ("inner", "share"),
    [
        (optax.adamw(0.1, eps=3.0, weight_decay=5.0), None),
        (optax.chain(optax.clip_by_global_norm(1e-3), optax.adam(0.1, eps=1e-12)), 0),
        (optax.inject_hyperparams(optax.adam)(0.1, eps=1e3), 1),
        (optax.partition({"a": optax.adam(0.1)}, {"w": "a"}), 0),
        (optax.lion(0.1), NAN),
        (optax.adafactor(0.1, min_dim_size_to_factor=2), NAN),
    ],
)
def test_an_epsilon_shows_in_any_optimizer_that_has_a_second_moment(inner, share):
    params = {"w": jnp.ones((3, 3))}
    found = examined(js.guard(inner, health=True), params, params)[0]
    # The probe is Adam's second step, after a first with gradients of 1.
    share = 3 / (3 + np.sqrt(0.999 / 1.999)) if share is None else share
    np.testing.assert_allclose(found.eps_share, [share], atol=0.01)
    assert np.isnan(found.second_moment[0]) == np.isnan(share) and found.optimizer_is_finite[0]


def test_a_broken_moment_and_a_frozen_layer():
    params = {name: jnp.ones(2) for name in "abc"}
    tx = js.guard(optax.adam(0.1), health=True, mask={"a": True, "b": True, "c": False})
    found, _, state = examined(tx, params, params | {"b": jnp.array([1e21, 1])})
    assert found.optimizer_is_finite.tolist() == [True, False, True] and found.param_norm[2] == 0
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state.monitors))


def test_it_examines_the_first_good_step_and_then_every_nth_and_changes_nothing():
    calls, grads = [], jnp.arange(1.0, 13).at[0].set(NAN).at[4].set(NAN)
    inner = optax.chain(optax.adam(0.1), optax.stateless(lambda x, _: (jax.debug.callback(calls.append, x), x)[1]))
    _, updates, records = run_steps(js.guard(inner, health=js.Health(3)), grads)
    jax.effects_barrier()
    assert records.health.step.tolist() == [0, 2, 2, 2, 2, 6, 6, 6, 9, 9, 9, 12] and len(calls) == 12
    assert_same(updates, run_steps(js.guard(inner), grads)[1])
    with pytest.raises(ValueError, match="pass them"):
        (tx := js.guard(inner, health=True)).update(grads, tx.init(grads))


@pytest.mark.parametrize("weighted", [False, True])
def test_the_noise_scale_of_a_known_problem(weighted):
    """Each sample's gradient is 1 plus noise of deviation 4, so the scale is 16 samples."""
    rng = np.random.default_rng(0)
    sizes = rng.integers(2, 9, 1200) if weighted else np.full(1200, 4)
    grads = 1 + 4 * rng.normal(size=(1200, 300)) / np.sqrt(sizes)[:, None]
    tx = js.guard(optax.sgd(0.1), accumulate=4, health=True)
    records = run_steps(tx, jnp.asarray(grads, "float32"), **{"weight": sizes} if weighted else {})[2]
    assert records.health.noise_scale[-1] == pytest.approx(16 if weighted else 4, rel=0.05)
    assert np.unique(records.health.step).tolist() == [0, 4, 404, 804]


def test_adopting_and_logging(tmp_path):
    params, adam = {"a": jnp.ones(2), "b": jnp.ones(3)}, optax.adam(0.1)
    saved = js.guard(adam).update(params, js.guard(adam).init(params))[1]
    tx = js.guard(adam, health=js.Health(7))
    grads = jax.tree.map(lambda x: x * jnp.arange(1.0, 21)[:, None], params)
    state, _, records = run_steps(tx, grads, js.adopt(tx.init(params), saved))
    assert_same(js.adopt(tx.init(params), state), state)
    with js.RunLogger(tmp_path, layer_names="ab", writers=[js.CsvWriter(tmp_path / "log.csv")]) as logger:
        logger.log(records, every=10)
    run = js.load(tmp_path)
    assert run["step"].tolist() == [2, 9, 10, 16, 20] and len(np.load(tmp_path / "vectors-0001-1/exponents.npy")) == 3
    assert_close(run["layers/b/exponents"], records.health.exponents[run["step"] - 2, 1])
    assert run.to_pandas()["layers/a/update_ratio"][0] == pytest.approx(0.1, rel=1e-3)
    assert js.load(tmp_path / "log.csv")["layers/b/param_norm"][0] == pytest.approx(3**0.5)


@pytest.mark.parametrize("on_spike", ["record", "skip", "clip"])
def test_spikes_of_the_loss_and_of_the_update(on_spike):
    rule, rates = js.NormHistory(4, 2.0), jnp.ones(10).at[8].set(9)
    inner = optax.GradientTransformationExtraArgs(
        lambda _: jnp.zeros(()), lambda x, n, _, rate, **__: (rate * x, n + 1)
    )
    tx = js.guard(inner, loss_history=rule, update_history=rule, on_spike=on_spike)
    state, updates, records = run_steps(tx, jnp.ones(10), value=jnp.ones(10).at[6].set(3), rate=rates)
    flagged = [np.flatnonzero(x).tolist() for x in (records.is_spike, records.is_loss_spike, records.is_update_spike)]
    assert flagged == [[], [6], [8]]
    skipped = [] if on_spike == "record" else [6, 8]
    assert (
        np.flatnonzero(records.outcome == js.Outcome.SPIKE).tolist() == np.flatnonzero(updates == 0).tolist() == skipped
    )
    assert state.inner_state == 10 - len(skipped)
    with pytest.raises(ValueError, match="value=loss"):
        tx.update(jnp.ones(()), state, rate=1.0)


def test_it_waits_for_an_inner_multi_steps_to_update():
    records = run_steps(js.guard(optax.MultiSteps(optax.sgd(0.5), 4), health=js.Health(2)), jnp.ones(12))[2]
    assert np.unique(records.health.step).tolist() == [0, 4, 12] and records.health.update_ratio[-1] == 0.5
