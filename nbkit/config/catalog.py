from importlib import import_module

CATALOG = import_module("nbkit.families").menu()
ANIMA = import_module("nbkit.families.anima").BASE
