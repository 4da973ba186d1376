"""Workers and services: the processes that run below a trial, or beside the trials."""
