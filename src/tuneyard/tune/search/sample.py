"""The classes of distributions, for searchers that read a space."""

from tuneyard.search.domains import Categorical, Domain, Float, Function, Integer

__all__ = ["Categorical", "Domain", "Float", "Function", "Integer"]
