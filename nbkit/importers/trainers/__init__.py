"""Reads the configs of other trainers. `formats.py` tells them apart, and each trainer's module translates its own."""
