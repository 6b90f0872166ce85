"""Makes a process say on standard error where each of rowbank's packages comes from.

Python imports this file at startup when its folder is on PYTHONPATH. The virtual environment holds
today's code, so without this proof a test could compare today's code with itself, and pass.
"""

import os
import sys
from importlib.machinery import PathFinder


class Witness:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if path is not None or not name.startswith("rowbank"):
            return None
        spec = PathFinder.find_spec(name)
        if spec:
            os.write(2, f"witness: imported {spec.origin}\n".encode())
        return spec


sys.meta_path.insert(0, Witness)
