"""The remote code of an engine that does not show a connector its model."""

import sys

from kvloom.checkpoint import code_files


def imported_code() -> dict[str, bytes]:
    """Return the digests of all the code that `trust_remote_code` has imported into this process."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("transformers_modules.")]
    return code_files(*(value for module in modules for value in vars(module).values() if isinstance(value, type)))
