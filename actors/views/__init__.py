"""Views of committed state, and watches that follow them."""
