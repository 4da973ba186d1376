"""Search spaces, and the searchers that choose configs from them."""
