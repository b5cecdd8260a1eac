"""The site's measurements and models: storing, training, comparing and promoting them."""
