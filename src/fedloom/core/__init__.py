"""Servers, clients, messages, state and the batch loop. No files, printing or processes."""
