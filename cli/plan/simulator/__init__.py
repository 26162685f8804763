"""A fleet on a simulated clock: the real schedulers, balancer and placement, over step costs."""
