"""Collection and tables across machines. Ray does the placing, the transport and the authentication."""
