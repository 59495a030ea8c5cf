"""Agents, and the `Policy` through which users call one."""
