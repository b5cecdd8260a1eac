.PHONY: models

# The core embeds the model, so it is built again afterwards.
models: rust
	$(VENV)/python -m teesched.training models/model.json docs/held-out.png
	$(MAKE) rust
