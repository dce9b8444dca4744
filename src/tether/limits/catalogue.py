"""The ways of enforcing limits by name. Flags, settings files and the reference page all find them here."""

from tether.limits.multipliers import PID, Lagrangian
from tether.limits.penalty import P3O
from tether.limits.steps import CPO, PCPO
from tether.limits.way import Way

WAYS: dict[str, type[Way]] = {way.name: way for way in (Lagrangian, PID, CPO, PCPO, P3O)}
