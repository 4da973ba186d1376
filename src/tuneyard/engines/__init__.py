"""Engines supply capacity as grants, and reach the agents that run attempts on it."""
