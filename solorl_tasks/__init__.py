"""Environments and data: opening and checking a user's, and our own. There is no learning code here."""
