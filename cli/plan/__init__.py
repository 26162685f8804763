"""`kvrelay plan`: how many nodes of each role a workload needs."""
