"""The commands of diffusers' example scripts. `mapping.read_command` is the entry point."""
