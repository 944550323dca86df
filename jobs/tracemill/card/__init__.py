"""What is published beside the rows: the figures, the card and the recipe."""
