"""Bulk transfers beside small requests, on an emulated network or under overload."""
