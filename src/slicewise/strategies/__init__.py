"""What a callback cannot do: keep the batch on the host, weigh losses across ranks."""
