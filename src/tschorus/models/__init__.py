"""The estimators: one package per model, which combines networks, features and heads, and their shared base."""
