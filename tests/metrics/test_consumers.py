import jax
import jax.numpy as jnp
import pytest

from jaxstats import metrics as m
from tests.helpers import NAN

LOSS = m.Mean("loss", higher_is_better=False)


@pytest.mark.parametrize(
    ("stopping", "values", "stops_at", "best"),
    [
        (m.EarlyStopping(LOSS, 2), [0.75, 0.4, 2.0, 1.5, 0.1], 4, 2),
        (m.EarlyStopping(LOSS, 2), [1, 1, NAN, 0], 3, 1),
        (m.EarlyStopping(LOSS, 2), [NAN, 5, 6, 7, 0], 4, 2),
        (m.EarlyStopping(LOSS, 2, min_delta=0.5), [3, 2.75, 2.5, 0], 3, 1),
        (m.EarlyStopping(LOSS, 1, warm_up=3), [1, 2, 3, 4, 5], 4, 1),
        (m.EarlyStopping(m.Accuracy(), 1), [0.1, 0.5, 0.4, 0.9], 3, 2),
    ],
)
def test_early_stopping_in_a_while_loop(stopping, values, stops_at, best):
    values = jnp.array(values, jnp.float32)
    state = jax.lax.while_loop(
        lambda s: ~s.should_stop & (s.epochs_seen < len(values)),
        lambda s: stopping.update(s, values[s.epochs_seen]),
        stopping.init(),
    )
    assert (state.epochs_seen, state.best_epoch, state.best_value) == (stops_at, best, values[best - 1])
    assert stopping.update(state, values[-1]) == state


def test_early_stopping_needs_a_direction():
    with pytest.raises(ValueError, match="higher_is_better of 'x'"):
        m.EarlyStopping(m.Mean("x"))


def test_the_table_follows_each_direction():
    table = m.EpochTable([LOSS, m.Accuracy(), m.Mean("<lr>")])
    for epoch, value in enumerate([NAN, 0.5, 0.25, 0.25, 0.75], 1):
        table.add(epoch, "valid", dict.fromkeys(("loss", "accuracy", "<lr>"), value))
    table.add(5, "test", {"loss": 9})
    assert table.best("loss", "valid") == table.worst("accuracy", "valid") == (3, 0.25)
    assert table.best("accuracy", "valid") == (5, 0.75) and table.best("<lr>", "valid") is None
    assert table.values("loss", "test") == {5: 9} and "&lt;lr&gt;" in table._repr_html_()
    with pytest.raises(ValueError, match="'typo'"):
        table.add(1, "train", {"typo": 1})
