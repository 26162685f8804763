"""What quantisation costs in accuracy, and saves in memory."""
