import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxstats import Count
from jaxstats._core.count import increment, multiply_words, subtract_words, to_words

BIG = 7_000_000_000


def count(value):
    return Count(jnp.asarray(to_words(value)))


def test_acts_as_its_integer_on_the_host():
    n = count(BIG)
    assert (int(n), f"{n:,}", str(n), bool(n), bool(count(0))) == (BIG, "7,000,000,000", str(BIG), True, False)
    assert (n - 1, n * 3, n // 7, n % 9, n / 2) == (BIG - 1, BIG * 3, BIG // 7, BIG % 9, BIG / 2)
    assert np.asarray(n).dtype == np.int64
    assert [10, 20, 30][count(1)] == 20
    assert count([1, BIG])[1] == BIG and count([1, BIG]).sum() == BIG + 1
    assert not isinstance(n, tuple)


def test_word_arithmetic_matches_python_integers():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(0, 2**62, 500) >> rng.integers(0, 62, 500) for _ in range(2))
    assert jax.jit(operator.add)(count(a), count(b)).tolist() == (a + b).tolist()
    assert Count(subtract_words(to_words(a + b), to_words(b))).tolist() == a.tolist()
    assert Count(multiply_words(to_words(a >> 10), to_words(b % 2000))).tolist() == ((a >> 10) * (b % 2000)).tolist()
    assert int(jax.jit(Count.sum)(count(a >> 10))) == sum((a >> 10).tolist())
    for compare in (operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge):
        np.testing.assert_array_equal(jax.jit(compare)(count(a), count(b)), compare(a, b))


def test_compares_with_plain_numbers_under_jit():
    found = jax.jit(lambda n: (n > 2**32, n == BIG, n > -1, n < jnp.int32(5), n.astype(jnp.float32)))(count(BIG))
    assert [x.item() for x in found] == [True, True, True, False, pytest.approx(BIG)]


@pytest.mark.parametrize("inexact", [lambda n: n * 2, lambda n: n + 0.5, lambda n: n.astype(jnp.int32), jnp.sum])
def test_what_cannot_be_exact_under_jit_raises(inexact):
    with pytest.raises(TypeError):
        jax.jit(inexact)(count(BIG))


@pytest.mark.parametrize("convert", [lambda n: n.astype(np.int32), jnp.asarray, jnp.array])
def test_never_wraps_into_int32(convert):
    with pytest.raises((OverflowError, TypeError)):
        convert(count(BIG))


def test_step_counters_saturate():
    assert increment(jnp.int32(2**31 - 1)) == 2**31 - 1
