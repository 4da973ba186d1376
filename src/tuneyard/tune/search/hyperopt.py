"""Search by HyperOpt."""

from tuneyard.search.hyperopt_search import HyperOptSearch

__all__ = ["HyperOptSearch"]
