import jax
import numpy as np
import pytest
from scipy import stats

from jaxlik import InputError
from jaxlik.engine import Options, replicate_key, seed_words


def key_data(words, indices, impl="philox4x32"):
    keys = jax.jit(jax.vmap(lambda i: jax.random.key_data(replicate_key(words, i, impl))))
    return np.asarray(keys(np.asarray(indices))).astype(np.uint64) @ np.array([2**32, 1], "u8")


def test_keys_are_the_splitmix64_sequence():
    expected = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert key_data(np.zeros(2, np.uint32), [1, 2, 3]).tolist() == expected


def test_neighbouring_seeds_and_indices_share_no_key():
    indices = np.r_[:50_000, 2**32 : 2**32 + 50_000]
    keys = np.concatenate([key_data(seed_words(seed), indices) for seed in (0, 1)])
    assert len(np.unique(keys)) == len(keys)


@pytest.mark.parametrize("impl", ["philox4x32", "threefry2x32"])
def test_draws_of_successive_replicates_are_uniform_and_unrelated(impl):
    def uniform(index):
        return jax.random.uniform(replicate_key(seed_words(0), index, impl))

    draws = np.asarray(jax.jit(jax.vmap(uniform))(np.arange(50_000)))
    assert str(jax.random.key_impl(replicate_key(seed_words(0), 3, impl))) == impl
    assert stats.kstest(draws, "uniform").pvalue > 0.001
    assert stats.pearsonr(draws[1:], draws[:-1]).pvalue > 0.001


@pytest.mark.parametrize("seed", [7, -7, 2**40])
def test_an_integer_and_its_keys_agree(seed):
    for form in (np.int64(seed), np.array(seed), jax.random.key(seed), jax.random.PRNGKey(seed)):
        np.testing.assert_array_equal(seed_words(form), seed_words(seed), strict=True)


def test_large_integers_are_not_cut_short():
    seeds = [0, 1, 2**32, 2**64, 2**64 + 1, 2**127, -(2**127)]
    assert len({tuple(seed_words(seed)) for seed in seeds}) == len(seeds)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("seed", 1.5),
        ("seed", True),
        ("seed", "1"),
        ("seed", np.random.default_rng(0)),
        ("seed", np.zeros((3, 2), np.uint32)),
        ("progress", "yes"),
        ("batch_size", 0),
        ("batch_size", 2.0),
        ("checkpoint", True),
        ("checkpoint", ""),
        ("executor", 4),
    ],
)
def test_bad_options_are_refused(name, value):
    with pytest.raises(InputError, match=f"^{name} must be"):
        Options(**{name: value})


def test_a_traced_seed_is_refused():
    with pytest.raises(InputError, match="outside the transformed function"):
        jax.jit(lambda key: Options(seed=key))(jax.random.key(0))
