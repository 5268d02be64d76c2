"""What a person sees. The only package that imports ipywidgets, IPython or google.colab."""
