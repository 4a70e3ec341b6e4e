"""What tools/quickstart runs once everything is installed."""
