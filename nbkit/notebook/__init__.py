"""What a person sees. Only this package imports ipywidgets."""
