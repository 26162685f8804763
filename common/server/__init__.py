"""What makes either role a server: its gRPC and HTTP ports, health checks and errors."""
