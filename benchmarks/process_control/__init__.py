"""Process plants with their PID controllers, and the benchmark that tries to beat those."""
