"""Scoring: `memory.score` for rows in memory, and `run.score` from files to files."""
