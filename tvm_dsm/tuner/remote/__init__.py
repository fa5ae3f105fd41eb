"""Measures candidates on other hosts, through TVM's RPC tracker and servers."""
