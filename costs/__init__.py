"""What an engine step costs."""
