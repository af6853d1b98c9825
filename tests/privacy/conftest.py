from tests.deploy.conftest import sites  # noqa: F401
