import os
import shutil

import pytest

from repertory.extensions.environments import PrefixEnvironment
from repertory.extensions.environments.conformance import EnvironmentConformance
from support.prefixes import FACTORIES


class TestShippedEnvironments(EnvironmentConformance):
    @pytest.fixture(params=FACTORIES)
    def environment(self, request, tmp_path):
        directory = tmp_path / "it's a $folder"
        directory.mkdir()
        return FACTORIES[request.param](str(directory))


class TestMachineWithoutSetsid(EnvironmentConformance):
    """As on macOS, where `sh` is bash too."""

    @pytest.fixture
    def environment(self, tmp_path):
        (tmp_path / "bin").mkdir()
        (tmp_path / "work").mkdir()
        for name in "bash cat chmod cp grep ln ls mkdir mkfifo mv readlink rm sleep touch wc".split():  # noqa: SIM905
            os.symlink(shutil.which(name), tmp_path / "bin" / name)
        os.symlink(shutil.which("bash"), tmp_path / "bin" / "sh")
        return PrefixEnvironment(["env", f"PATH={tmp_path}/bin"], tmp_path / "work")
