"""Scorers: functions that judge generated answers. They serve as metrics, and as rewards."""
