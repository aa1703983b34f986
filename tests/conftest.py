import os

import pytest
from hypothesis import settings

pytest_plugins = ["tests.support.foreground"]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") == "true":
        report.outcome, report.longrepr = "failed", f"with CI=true nothing may be skipped: {report.longrepr[2]}"
    return report
