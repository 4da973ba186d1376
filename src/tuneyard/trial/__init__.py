"""What runs inside the process of a trial, a worker or a service."""
