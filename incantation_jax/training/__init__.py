"""The three training stages and the one loop that runs them."""
