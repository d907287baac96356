"""Conversations: checking messages, and rendering them through a chat template."""
