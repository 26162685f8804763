"""Rewrites JSON Schema keywords that llguidance refuses as equivalent ones that it enforces.

Pydantic, Zod and TypeBox emit them. A keyword with no exact rewrite is left in place, so that
llguidance refuses it by name. A rewrite can grow a schema greatly, so it runs in the sandbox.
"""
