from tests.support.instance import seed_store


def seeded(instance):
    """Spares an instance that `start` would not seed the compression of the base image."""
    seed_store(instance.data_dir / "store")
    return instance
