from . import vib

__all__ = ["vib"]
