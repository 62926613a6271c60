"""Pointsman beside Envoy, HAProxy and nginx. `benches/README.md` is the manual."""
