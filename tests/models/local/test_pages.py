from random import Random

import pytest

from tokentape.models.local.pages import PagePool, PageTable


def fill(pool, tokens, tenant="acme"):
    table = PageTable(tenant)
    reused = pool.reuse(table, tokens, 0)
    assert pool.grow(table, len(tokens))
    pool.share(table, tokens, len(tokens))
    return table, reused


def test_a_prefix_is_reused_by_its_tenant_alone():
    pool = PagePool(16, 4)
    pool.release(fill(pool, list(range(13)))[0])
    assert fill(pool, [*range(10), 99, 99, 99])[1] == 8
    assert fill(pool, list(range(13)), tenant="other")[1] == 0


def test_the_last_token_is_left_to_compute():
    pool = PagePool(16, 4)
    fill(pool, list(range(8)))
    assert fill(pool, list(range(8)))[1] == 4


def test_the_ends_of_the_oldest_prefix_are_evicted_first():
    pool = PagePool(6, 4)
    old, new = list(range(12)), list(range(100, 108))
    for tokens in (old, new, list(range(200, 208))):
        pool.release(fill(pool, tokens)[0])
    assert pool.reuse(PageTable("acme"), [*new, 0], 0) == 8
    assert pool.reuse(PageTable("acme"), [*old, 0], 0) == 8


@pytest.mark.parametrize("seed", range(10))
def test_pages_hold_what_their_sequences_expect_and_none_leaks(seed):
    rng, pool, contents, open_ = Random(seed), PagePool(24, 2), {}, []
    for _ in range(400):
        if open_ and rng.random() < 0.5:
            pool.release(open_.pop(rng.randrange(len(open_)))[0])
        tenant, tokens = rng.choice("ab"), rng.choices([0, 1], [9, 1], k=rng.randint(1, 14))
        table = PageTable(tenant)
        reused = pool.reuse(table, tokens, 0)
        if not pool.grow(table, len(tokens)):
            pool.release(table)
            continue
        for index in range(reused // 2, len(table.pages)):
            contents[table.pages[index]] = tenant, tokens[: 2 * index + 2]
        pool.share(table, tokens, len(tokens))
        open_.append((table, tenant, tokens))
        for table, tenant, tokens in open_:
            for index, page in enumerate(table.pages):
                assert contents[page] == (tenant, tokens[: 2 * index + 2])
    for table, _, _ in open_:
        pool.release(table)
    assert pool.free == 24
