"""Keep the messages of a model's first download out of the outputs that nbval compares."""

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    """Set the environment that a notebook's kernel inherits when its first cell is set up."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        patch.setenv("HF_HUB_VERBOSITY", "error")
        return (yield)
