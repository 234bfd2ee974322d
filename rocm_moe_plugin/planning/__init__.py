"""Choosing a backend for a problem, checking it, and reporting why."""
