"""The compiler's product: one zip file that runs by itself."""

from ranvier.package.package import Package, load

__all__ = ["Package", "load"]
