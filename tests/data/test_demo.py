from scope_flwr.data.cache import Cache
from scope_flwr.data.dataset import load_dataset
from scope_flwr.data.sources import open_catalog


def test_the_demo_is_clean_and_repeatable(tmp_path):
    caches = [Cache(tmp_path / name, 1) for name in "ab"]
    first, second = (load_dataset(open_catalog("demo", cache), 32, cache) for cache in caches)
    assert first.catalog.counts() == {
        domain: dict.fromkeys("0123456789", 12)
        for domain in ("handwritten", "outline", "photo", "printed")
    }
    assert first.catalog.problems == []
    assert len(set(first.digests)) == 480
    assert first.fingerprint == second.fingerprint
