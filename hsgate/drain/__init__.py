"""Carries out what the state machine in `core.machine` decides."""
