"""Reads other trainers' commands and configs: text in, and a `Config` out."""
