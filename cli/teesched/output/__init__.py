"""Predictions, as `teesched predict` shows them: text, a sweep or a table."""
