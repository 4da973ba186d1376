"""Grid and random search."""

from tuneyard.search.variants import BasicVariantGenerator

__all__ = ["BasicVariantGenerator"]
