"""Figures, tables and glued numbers for the book's chapters.

It also exports the functions with which a report reads a user's table and writes its predictions.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
