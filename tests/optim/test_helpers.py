import jax
import jax.numpy as jnp
import optax
import pytest

import jaxstats as js
from tests.helpers import NAN

SGD, PARAMS = optax.sgd(1.0), jnp.ones(2)


def test_telemetry_finds_by_name_at_any_depth():
    tx = optax.chain(js.track(name="raw"), optax.scale(2.0), js.guard(optax.chain(SGD, js.track(name="updates"))))
    _, state = tx.update(jnp.array([3.0, 4.0]), tx.init(PARAMS))
    assert [js.telemetry(state, name).gradients.global_norm for name in ("raw", "grads", "updates")] == [5, 10, 10]
    for name in (None, "other"):
        with pytest.raises(ValueError, match=r"\['raw', 'grads', 'updates'\]"):
            js.telemetry(state, name)


def test_what_is_off_is_none_and_not_in_the_state():
    state = js.guard(SGD, history=None, scaler=js.GradScaler(enabled=False)).init(PARAMS)
    assert set(state.monitors["grads"]) == {"steps", "gradients"}
    record = js.telemetry(state)
    assert {record.scaler, record.loss_scale, record.layers, record.history, record.update_norm} == {None}
    assert js.scale_loss(2.0, state) == 2


def test_a_record_outlives_a_donated_state():
    tx = js.guard(SGD, scaler=js.GradScaler())
    update = jax.jit(tx.update, donate_argnums=1)
    _, state = update(PARAMS, tx.init(PARAMS))
    record = js.telemetry(state)
    update(PARAMS, state)
    assert "step_count=1, outcome=applied" in repr(record)


@pytest.mark.parametrize("read", [js.telemetry, lambda s: js.scale_loss(1.0, s), lambda s: js.unless_skipped(s, 1, 2)])
def test_the_wrong_argument_says_what_to_pass(read):
    with pytest.raises(ValueError, match="Pass its state"):
        read(js.guard(SGD))
    with pytest.raises(ValueError, match=r"jaxstats\.guard"):
        read(SGD.init(PARAMS))


def test_value_and_grad_scales_only_the_gradients():
    state = js.guard(SGD, scaler=js.GradScaler(8.0)).init(PARAMS)
    assert js.value_and_grad(lambda x: x * x, state)(3.0) == (9, 48)
    assert js.value_and_grad(lambda x, y: (x * y, {"x": x}), state, has_aux=True, argnums=1)(3.0, 2.0) == (
        (6, {"x": 3}),
        24,
    )
    assert js.scale_loss(jnp.float16(60000), state) == 480000


def test_unless_skipped():
    tx = js.guard(SGD, accumulate=2)
    state, kept = tx.init(PARAMS), []
    for factor in (1, 1, NAN, 1, 1, NAN, 1):
        _, state = tx.update(PARAMS * factor, state)
        kept.append(js.unless_skipped(state, {"mean": 1.0}, {"mean": 0.0})["mean"])
    assert kept == [1, 1, 0, 0, 1, 0, 1]
