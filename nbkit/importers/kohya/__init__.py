"""kohya's sd-scripts and musubi-tuner, as a TOML or a command, and the JSON of the kohya_ss GUI."""
