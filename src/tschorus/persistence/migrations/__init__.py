"""Migrations to the current schema: one module per format version that needs one."""
