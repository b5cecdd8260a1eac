"""One self-contained HTML page on how well a model fits."""
