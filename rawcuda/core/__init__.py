"""The owning objects: contexts and what is made in them."""
