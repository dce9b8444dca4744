"""The constraint methods by name. Flags, settings files and the reference page all find them here."""

from tether.limits.corrections import CPO, P3O, PCPO
from tether.limits.method import ConstraintMethod
from tether.limits.multipliers import PID, Lagrangian

CONSTRAINT_METHODS: dict[str, type[ConstraintMethod]] = {
    method.name: method for method in (Lagrangian, PID, CPO, PCPO, P3O)
}
