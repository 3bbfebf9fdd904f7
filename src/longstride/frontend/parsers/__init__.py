"""Divides a chat's output into reasoning, text and tool calls."""
