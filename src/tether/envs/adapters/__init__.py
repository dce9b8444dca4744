"""An adapter for each kind of environment."""
