"""`Plant`: a simulator that is made from equations, a state-space model or an FMU."""
