import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxstats as js


def after(scaler, flags, state=None):
    state = scaler.init() if state is None else state
    return jax.lax.scan(lambda s, finite: (scaler.update(s, finite),) * 2, state, jnp.array(flags, bool))


def test_grows_on_time_and_backs_off():
    scaler = js.GradScaler(init_scale=1024, growth_interval=5)
    assert after(scaler, [1] * 5)[1].loss_scale.tolist() == [1024] * 4 + [2048]
    assert scaler.stats(after(scaler, [1, 1, 1, 1, 0])[0]) == (512, 0, True)


def test_stops_at_ceiling_and_floor():
    scaler = js.GradScaler(growth_interval=1, min_scale=128)
    assert after(scaler, [1] * 200)[0].loss_scale == 2**24
    restored = pickle.loads(pickle.dumps(after(scaler, [0] * 200)[0]))
    assert after(scaler, [0], restored)[0].loss_scale == 128


@pytest.mark.parametrize("hysteresis", [1, 3])
def test_follows_a_plain_model(hysteresis):
    flags = np.random.default_rng(0).random(400) > 0.15
    scale, good, allowance, expected = 2.0**10, 0, hysteresis, []
    for finite in flags:
        good, allowance = (good + 1, allowance) if finite else (0, allowance - 1)
        if not finite and allowance <= 0:
            scale /= 2
        if good == 6:
            scale, good, allowance = scale * 2, 0, hysteresis
        expected.append(scale)
    scaler = js.GradScaler(2.0**10, growth_interval=6, hysteresis=hysteresis, min_scale=2.0**-60, max_scale=2.0**60)
    assert after(scaler, flags)[1].loss_scale.tolist() == expected


def test_scales_and_unscales_in_float32():
    scaler = js.GradScaler()
    assert scaler.scale(scaler.init(), jnp.float16(10)) == 655360
    grads = scaler.unscale(scaler.init(), {"w": jnp.float16(1e-3), "n": 3})
    assert grads == {"w": pytest.approx(1.526e-8, rel=1e-3), "n": 3}


def test_disabled_ignores_a_restored_scale():
    scaler, restored = js.GradScaler(enabled=False), js.GradScaler().init()
    assert scaler.scale(restored, 2.0) == scaler.unscale(restored, 2.0) == 2
    assert scaler.stats(scaler.update(restored, False)) == (1, 0, False)


@pytest.mark.parametrize(
    ("name", "value"),
    [("growth_factor", 0.5), ("backoff_factor", 2.0), ("growth_interval", 0), ("hysteresis", 1.5), ("init_scale", 0.5)],
)
def test_bad_settings(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*got {value}"):
        js.GradScaler(**{name: value})


def test_follows_torch():
    torch = pytest.importorskip("torch")
    flags = np.random.default_rng(1).random(300) > 0.2
    settings = {"init_scale": 2.0**10, "growth_factor": 4.0, "backoff_factor": 0.25, "growth_interval": 3}
    theirs, weight = torch.amp.GradScaler("cpu", **settings), torch.zeros((), requires_grad=True)
    optimizer, expected = torch.optim.SGD([weight], lr=1.0), []
    for finite in flags:
        optimizer.zero_grad()
        theirs.scale(weight * (1.0 if finite else np.inf)).backward()
        theirs.step(optimizer)
        theirs.update()
        expected.append((theirs.get_scale(), weight.item()))

    tx = js.guard(optax.sgd(1.0), scaler=js.GradScaler(**settings, min_scale=2.0**-100, max_scale=2.0**100))

    def step(carry, slope):
        weight, state = carry
        _, grad = js.value_and_grad(lambda w: w * slope, state)(weight)
        update, state = tx.update(grad, state)
        return (weight + update, state), (js.telemetry(state).scaler.scale, weight + update)

    start = jnp.zeros(())
    _, found = jax.lax.scan(step, (start, tx.init(start)), np.where(flags, 1.0, np.inf))
    chex.assert_trees_all_equal(np.array(found).T, np.array(expected, np.float32))
