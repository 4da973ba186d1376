"""How processes talk to each other: channels, TLS, and a link that survives a break."""
