"""One layer a file, with its close kin. Every file is imported here, which registers its layers."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
