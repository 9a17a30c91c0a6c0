"""Which tokens each step computes, and which KV blocks hold them."""
