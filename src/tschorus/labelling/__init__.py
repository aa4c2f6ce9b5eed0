"""From unlabelled recordings to checked labels: choosing cases, search, change points, label errors, explanations."""
