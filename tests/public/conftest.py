import os

# These are read on import, and inherited by the jobs that tests start.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import pytest


def pytest_ignore_collect(collection_path, config):
    """Importing these libraries takes many seconds, which other selections need not pay."""
    chosen = set(config.option.markexpr.split())
    is_wanted = not chosen or ("not" not in chosen and chosen & {"models", "large", "ray"})
    return None if is_wanted else True


@pytest.fixture
def fresh(connect, cramped, namespace):
    """fresh(name) connects to an empty namespace on two cramped shards."""
    return lambda name="first": connect(cramped[:2], namespace=f"{namespace}-{name}")
