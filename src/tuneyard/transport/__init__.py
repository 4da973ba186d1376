"""How processes talk to each other: channels, TLS, and links that survive a reconnect."""
