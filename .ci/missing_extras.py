"""A pytest plugin for a Python that some extras have no build for. It skips the tests that ask for one of them."""

from importlib.util import find_spec

import pytest

import tether.errors

_MISSING = [module for module in ("envpool", "onnx", "onnxruntime", "fmpy") if not find_spec(module)]
_import_module = tether.errors.import_module


def _import_or_skip(module):
    if module in _MISSING:
        pytest.skip(f"{module} is not installed")
    return _import_module(module)


tether.errors.import_module = _import_or_skip
