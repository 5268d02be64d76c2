"""Reads a pasted diffusers training command. `mapping.config_from_command` is the entry point."""
