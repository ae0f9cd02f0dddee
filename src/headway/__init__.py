"""Headway, a multi-tenant inference server.

Its public surface is the command line, the configuration file and the HTTP routes. The modules
under this package are internal.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
