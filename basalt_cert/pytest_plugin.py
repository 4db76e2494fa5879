"""The options of `pytest --kcert`. Every run of pytest imports this, so it imports nothing else."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest


def pytest_addoption(parser: "pytest.Parser") -> None:
    group = parser.getgroup("kcert")
    group.addoption(
        "--kcert",
        action="store_true",
        help="judge each assert_close and allclose against the PyTorch calls that made its reference side",
    )
    group.addoption("--kcert-out", metavar="DIR", help="write a signed certificate there; implies --kcert")
    group.addoption(
        "--kcert-declare",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="what the kernels declare, such as input_precision=tf32; repeatable",
    )


def pytest_configure(config: "pytest.Config") -> None:
    if config.getoption("kcert") or config.getoption("kcert_out"):
        from basalt_cert.api.assertions.plugin import Judging

        config.pluginmanager.register(Judging(config), "kcert-judging")
