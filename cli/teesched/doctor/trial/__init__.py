"""`doctor --try`: launch one platform on this node, and check it step by step."""
