"""The one port for every model. It forwards under leases, and the daemon alone decides what starts and stops."""
