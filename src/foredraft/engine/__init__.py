"""The one decode loop, and what feeds it."""
