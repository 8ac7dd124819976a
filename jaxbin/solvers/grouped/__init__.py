"""Models of grouped rows: absorbed effects, conditional logit and a random intercept."""
