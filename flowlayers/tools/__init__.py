"""Whole tasks that the command line and Python share."""
