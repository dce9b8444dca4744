"""The ways of enforcing limits by name. Flags, settings files and the reference page all find them here."""

from tether.limits.corrections import CPO, P3O, PCPO
from tether.limits.multipliers import PID, Lagrangian
from tether.limits.way import Way

WAYS: dict[str, type[Way]] = {way.name: way for way in (Lagrangian, PID, CPO, PCPO, P3O)}
