"""Pure maths: masks, returns and losses."""
