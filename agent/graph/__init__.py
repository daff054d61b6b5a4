"""The one front end: captures graphs, puts them in canonical form, and finds regions and stored problems in them."""
