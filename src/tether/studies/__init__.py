"""Studies, which answer one question with many ordinary runs: sweeps, searches for settings, and robustness grids."""
