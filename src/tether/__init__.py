"""Reinforcement learning that stays inside the limits you state. Only the names in `__all__` are public."""

import lazy_loader as _lazy_loader

from tether.envs import velocity as _velocity

__version__ = "0.1.0"

_velocity.register()

# The public names are listed in __init__.pyi. Each is imported when it is first used, so that worker processes and
# `tether --help` never import JAX.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
