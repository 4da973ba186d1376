"""The pure core: events in, commands out. It alone decides what runs, where, and when it ends."""
